//! A column in which each row is a tensor, however its Arrow type nests the values.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, ListArray, MutableArrayData, make_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type};

use super::tensor_type::{TensorType, VARIABLE_SHAPE_TENSOR, declared_shape, item, list_size};
use crate::error::{ensure, invalid};
use crate::{Error, Result};

/// The shapes of the rows, which all have one rank.
#[derive(Clone, Debug)]
pub(crate) enum Shapes {
    /// The column's type fixes the shape.
    Fixed(Vec<usize>),
    /// `rank` dimensions for each row.
    Varying { rank: usize, dimensions: Vec<usize> },
}

impl Shapes {
    pub fn rank(&self) -> usize {
        match self {
            Self::Fixed(shape) => shape.len(),
            Self::Varying { rank, .. } => *rank,
        }
    }

    pub fn of_row(&self, row: usize) -> &[usize] {
        match self {
            Self::Fixed(shape) => shape,
            Self::Varying { rank, dimensions } => &dimensions[row * rank..][..*rank],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TensorRows {
    /// The elements of all rows, each row in row-major order.
    pub values: ArrayRef,
    /// Each row's part of `values`. That of a null row means nothing.
    pub segments: Vec<Range<usize>>,
    pub shapes: Shapes,
    pub nulls: Option<NullBuffer>,
    pub dim_names: Option<Vec<String>>,
}

impl TensorRows {
    /// Takes a tensor column, nested lists, or scalars, which are tensors of rank 0.
    pub fn new(field: &Field, array: &ArrayRef) -> Result<Self> {
        if field.extension_type_name() == Some(VARIABLE_SHAPE_TENSOR)
            && let Some([data, shapes]) = array.as_struct_opt().map(|parts| parts.columns())
        {
            return Self::with_shape_column(data, shapes, array.nulls());
        }
        let mut rows = Self::of_lists(array)?;
        rows.dim_names = TensorType::of(field)?.and_then(|tensor| tensor.dim_names);
        match declared_shape(field)? {
            Some(shape) => rows.reshape(shape),
            None => Ok(rows),
        }
    }

    /// Rows whose values lie end to end. A null row of varying shape has no values.
    pub fn compact(
        values: ArrayRef,
        len: usize,
        shapes: Shapes,
        nulls: Option<NullBuffer>,
    ) -> Self {
        let mut end = 0;
        let segment = |row| {
            let start = end;
            end += shapes.of_row(row).iter().product::<usize>();
            start..end
        };
        Self { segments: (0..len).map(segment).collect(), values, shapes, nulls, dim_names: None }
    }

    fn of_lists(array: &ArrayRef) -> Result<Self> {
        let len = array.len();
        let mut rows =
            Self::compact(Arc::clone(array), len, Shapes::Fixed(Vec::new()), array.logical_nulls());
        // The sizes along each axis: one for the column, or one for each row.
        let (mut axes, mut fixed): (Vec<Vec<usize>>, _) = (Vec::new(), true);
        loop {
            let level = Arc::clone(&rows.values);
            let (child, sizes) = match level.data_type() {
                DataType::FixedSizeList(_, size) => {
                    let size = *size as usize;
                    rows.mask_nulls_of(&level, !axes.is_empty());
                    rows.segments
                        .iter_mut()
                        .for_each(|segment| *segment = segment.start * size..segment.end * size);
                    (level.as_fixed_size_list().values(), vec![size])
                }
                DataType::List(_) => {
                    let list = level.as_list::<i32>();
                    (list.values(), rows.descend(&level, |index| list.offsets()[index] as usize)?)
                }
                DataType::LargeList(_) => {
                    let list = level.as_list::<i64>();
                    (list.values(), rows.descend(&level, |index| list.offsets()[index] as usize)?)
                }
                DataType::ListView(child) | DataType::LargeListView(child) => {
                    rows.values = cast(&level, &DataType::LargeList(Arc::clone(child)))?;
                    continue;
                }
                _ => break,
            };
            fixed &= matches!(level.data_type(), DataType::FixedSizeList(..));
            rows.values = Arc::clone(child);
            axes.push(sizes);
        }
        let size =
            |axis: &Vec<usize>, row: usize| axis.get(row).or(axis.first()).copied().unwrap_or(0);
        rows.shapes = match fixed {
            true => Shapes::Fixed(axes.concat()),
            false => {
                let dimensions =
                    (0..len).flat_map(|row| axes.iter().map(move |axis| size(axis, row))).collect();
                Shapes::Varying { rank: axes.len(), dimensions }
            }
        };
        Ok(rows)
    }

    /// Moves the segments down one level of lists, and gives each row's length at that level.
    fn descend(&mut self, level: &ArrayRef, offset: impl Fn(usize) -> usize) -> Result<Vec<usize>> {
        self.mask_nulls_of(level, true);
        let mut sizes = Vec::with_capacity(self.len());
        for row in 0..self.len() {
            let lists = self.segments[row].clone();
            let size =
                if lists.is_empty() { 0 } else { offset(lists.start + 1) - offset(lists.start) };
            if self.is_valid(row)
                && lists.clone().skip(1).any(|list| offset(list + 1) - offset(list) != size)
            {
                return Err(invalid!("its nested lists differ in length, so it is no tensor")
                    .at_row(row as u64));
            }
            self.segments[row] = offset(lists.start)..offset(lists.end);
            sizes.push(size);
        }
        Ok(sizes)
    }

    fn mask_nulls_of(&mut self, level: &ArrayRef, is_inner: bool) {
        let Some(inner) = level.logical_nulls().filter(|nulls| is_inner && nulls.null_count() > 0)
        else {
            return;
        };
        let whole = |row: usize| {
            inner.slice(self.segments[row].start, self.segments[row].len()).null_count() == 0
        };
        let complete = NullBuffer::new(BooleanBuffer::collect_bool(self.len(), whole));
        self.nulls = NullBuffer::union(self.nulls.as_ref(), Some(&complete));
    }

    fn with_shape_column(
        data: &ArrayRef,
        shapes: &ArrayRef,
        nulls: Option<&NullBuffer>,
    ) -> Result<Self> {
        let mut rows = Self::of_lists(data)?;
        rows.nulls = NullBuffer::union(rows.nulls.as_ref(), nulls);
        let shapes = shapes
            .as_fixed_size_list_opt()
            .ok_or_else(|| invalid!("invalid {VARIABLE_SHAPE_TENSOR} column"))?;
        let sizes = cast(shapes.values(), &DataType::Int64)?;
        let dimensions =
            sizes.as_primitive::<Int64Type>().values().iter().map(|&size| size as usize).collect();
        rows.shapes = Shapes::Varying { rank: shapes.value_length() as usize, dimensions };
        rows.check_lengths()?;
        Ok(rows)
    }

    fn check_lengths(&self) -> Result<()> {
        for row in self.valid_rows() {
            let (shape, found) = (self.shapes.of_row(row), self.segments[row].len());
            let expected = list_size(shape)?;
            if expected as usize != found {
                return Err(invalid!(
                    "shape {shape:?} takes {expected} values, but it has {found}"
                )
                .at_row(row as u64));
            }
        }
        Ok(())
    }

    /// The same values under one shape, which every row must fill.
    pub fn reshape(self, shape: Vec<usize>) -> Result<Self> {
        let (size, fixed) = (list_size(&shape)? as usize, matches!(self.shapes, Shapes::Fixed(_)));
        let same_size = fixed && self.shapes.of_row(0).iter().product::<usize>() == size;
        ensure!(
            same_size || !fixed,
            "rows of shape {:?} do not fit shape {shape:?}",
            self.shapes.of_row(0)
        );
        let rows = Self { shapes: Shapes::Fixed(shape), ..self };
        if !same_size {
            rows.check_lengths()?;
        }
        Ok(rows)
    }

    /// Makes every row that has a null element a null row.
    pub fn masking_null_elements(mut self) -> Self {
        self.mask_nulls_of(&Arc::clone(&self.values), true);
        self
    }

    pub fn len(&self) -> usize {
        self.segments.len()
    }

    pub fn null_count(&self) -> usize {
        self.nulls.as_ref().map_or(0, NullBuffer::null_count)
    }

    pub fn is_valid(&self, row: usize) -> bool {
        self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    pub fn valid_rows(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len()).filter(|&row| self.is_valid(row))
    }

    /// The row that holds element `element` of `values`.
    pub fn row_of(&self, element: u64) -> u64 {
        self.segments.partition_point(|segment| segment.end as u64 <= element) as u64
    }

    /// The shape that all rows have.
    pub fn common_shape(&self) -> Result<&[usize]> {
        let mut shapes = self.valid_rows().map(|row| (row, self.shapes.of_row(row)));
        let first = match (&self.shapes, shapes.next()) {
            (Shapes::Fixed(shape), _) => return Ok(shape),
            (_, first) => first.ok_or_else(|| invalid!("no row shows the shape"))?.1,
        };
        match shapes.find(|(_, shape)| *shape != first) {
            Some((row, shape)) => {
                Err(invalid!("its shape is {shape:?}, not {first:?}").at_row(row as u64))
            }
            None => Ok(first),
        }
    }

    /// The number of values that a row has in compact form.
    pub fn compact_len(&self, row: usize) -> usize {
        match &self.shapes {
            Shapes::Fixed(shape) => shape.iter().product(),
            Shapes::Varying { .. } if self.is_valid(row) => self.segments[row].len(),
            Shapes::Varying { .. } => 0,
        }
    }

    /// The values end to end. Null rows keep their place if the shape is fixed.
    pub fn compact_values(&self) -> Result<ArrayRef> {
        let start = self.segments.first().map_or(0, |segment| segment.start);
        let mut end = start;
        let in_place = self.segments.iter().enumerate().all(|(row, segment)| {
            end += self.compact_len(row);
            segment.end == end && segment.len() == self.compact_len(row)
        });
        if in_place {
            return Ok(self.values.slice(start, end - start));
        }
        let data = self.values.to_data();
        let mut out = MutableArrayData::new(vec![&data], self.null_count() > 0, 0);
        for (row, segment) in self.segments.iter().enumerate() {
            match self.is_valid(row) {
                true => out.try_extend(0, segment.start, segment.end)?,
                false if self.compact_len(row) > 0 => {
                    out.try_extend_nulls(self.compact_len(row))?
                }
                false => {}
            }
        }
        Ok(make_array(out.freeze()))
    }

    /// The shapes in compact form, where a null row of varying shape is empty.
    pub fn compact_shapes(&self) -> Shapes {
        let mut shapes = self.shapes.clone();
        if let Shapes::Varying { rank, dimensions } = &mut shapes {
            let null_rows = (0..self.len()).filter(|&row| !self.is_valid(row));
            null_rows.for_each(|row| dimensions[row * *rank..][..*rank].fill(0));
        }
        shapes
    }

    /// The field of [`Self::to_array`].
    pub fn field(&self, name: &str) -> Result<Field> {
        let element = self.values.data_type().clone();
        match &self.shapes {
            Shapes::Fixed(shape) if !shape.is_empty() => TensorType {
                shape: shape.clone(),
                dim_names: self.dim_names.clone(),
                permutation: None,
            }
            .field(name, element, true),
            shapes => Ok(Field::new(
                name,
                (0..shapes.rank()).fold(element, |inner, _| DataType::List(item(inner))),
                true,
            )),
        }
    }

    /// Scalars for rank 0, a tensor column for a fixed shape, and otherwise nested lists.
    pub fn to_array(&self) -> Result<ArrayRef> {
        let (mut array, nulls) = (self.compact_values()?, self.nulls.clone());
        let shapes = self.compact_shapes();
        if shapes.rank() == 0 {
            let nulls = NullBuffer::union(array.nulls(), nulls.as_ref());
            return Ok(make_array(array.to_data().into_builder().nulls(nulls).build()?));
        }
        if let Shapes::Fixed(shape) = &shapes {
            let child = item(array.data_type().clone());
            return Ok(Arc::new(FixedSizeListArray::try_new_with_length(
                child,
                list_size(shape)?,
                array,
                nulls,
                self.len(),
            )?));
        }
        if i32::try_from(array.len()).is_err() {
            return Err(Error::BatchTooLarge);
        }
        for axis in (0..shapes.rank()).rev() {
            let lengths = (0..self.len()).map(|row| shapes.of_row(row));
            let lengths = lengths
                .flat_map(|shape| std::iter::repeat_n(shape[axis], shape[..axis].iter().product()));
            let (child, nulls) =
                (item(array.data_type().clone()), nulls.clone().filter(|_| axis == 0));
            array = Arc::new(ListArray::try_new(
                child,
                OffsetBuffer::from_lengths(lengths),
                array,
                nulls,
            )?);
        }
        Ok(array)
    }
}
