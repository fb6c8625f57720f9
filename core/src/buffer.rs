use crate::Result;
use crate::error::ensure;
use crate::wire::{Put, Reader, tags};

/// The least alignment that a buffer with any bytes may declare.
pub const MIN_BUFFER_ALIGNMENT: u32 = 64;

tags! {
    /// Where a buffer lives.
    DeviceTag, "device" {
        /// Host memory.
        Cpu = 0,
        /// NVIDIA CUDA.
        Cuda = 1,
        /// AMD ROCm.
        Rocm = 2,
        /// Apple Metal.
        Metal = 3,
        /// Vulkan.
        Vulkan = 4,
        /// WebGPU.
        WebGpu = 5,
        /// Qualcomm Hexagon.
        Hexagon = 6,
        /// Intel Level Zero.
        LevelZero = 7,
        /// OpenCL.
        OpenCl = 8,
    } else Private
}

tags! {
    /// How a consumer learns that the producer's writes are complete.
    SyncMode, "sync mode" {
        /// They were complete at hand-over.
        ProducerSynced = 0,
        /// It waits for a device event.
        Event = 1,
        /// The producer ordered them before the consumer's stream.
        ConsumerStream = 2,
    }
}

tags! {
    /// Who can reach a buffer without a copy.
    MemoryClass, "memory class" {
        /// Its own device.
        Standard = 0,
        /// The host, and the device over its interconnect.
        HostPinned = 1,
        /// Host and device, coherently.
        Unified = 2,
        /// Peer devices.
        Peer = 3,
    } else Private
}

/// One entry of a descriptor's buffer table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct BufferHandle {
    byte_size: u64,
    alignment: u32,
    device: DeviceTag,
    sync_mode: SyncMode,
    memory_class: MemoryClass,
}

impl BufferHandle {
    /// A handle in the standard memory class.
    pub fn new(
        byte_size: u64,
        alignment: u32,
        device: DeviceTag,
        sync_mode: SyncMode,
    ) -> Result<Self> {
        DeviceTag::from_tag(device.tag())?;
        ensure!(
            alignment.is_power_of_two() && (byte_size == 0 || alignment >= MIN_BUFFER_ALIGNMENT),
            "buffer alignment {alignment} is not a power of two of at least {MIN_BUFFER_ALIGNMENT}"
        );
        ensure!(
            device != DeviceTag::Cpu || sync_mode == SyncMode::ProducerSynced,
            "a CPU buffer cannot have the sync mode {sync_mode:?}"
        );
        Ok(Self { alignment, device, sync_mode, ..Self::host(byte_size) })
    }

    /// A handle for ordinary host memory.
    pub fn host(byte_size: u64) -> Self {
        Self {
            byte_size,
            alignment: MIN_BUFFER_ALIGNMENT,
            device: DeviceTag::Cpu,
            sync_mode: SyncMode::ProducerSynced,
            memory_class: MemoryClass::Standard,
        }
    }

    /// The same handle in another memory class, if its device has that class.
    pub fn with_memory_class(self, memory_class: MemoryClass) -> Result<Self> {
        use DeviceTag::*;
        let allowed = match MemoryClass::from_tag(memory_class.tag())? {
            MemoryClass::Standard => true,
            MemoryClass::HostPinned | MemoryClass::Unified => self.device != WebGpu,
            MemoryClass::Peer => {
                matches!(self.device, Cuda | Rocm | Vulkan | LevelZero | Private(_))
            }
            MemoryClass::Private(_) => matches!(self.device, Private(_)),
        };
        ensure!(allowed, "device {:?} has no memory class {memory_class:?}", self.device);
        Ok(Self { memory_class, ..self })
    }

    /// The size in bytes.
    pub fn byte_size(&self) -> u64 {
        self.byte_size
    }

    /// The declared alignment in bytes.
    pub fn alignment(&self) -> u32 {
        self.alignment
    }

    /// The device.
    pub fn device(&self) -> DeviceTag {
        self.device
    }

    /// The sync mode.
    pub fn sync_mode(&self) -> SyncMode {
        self.sync_mode
    }

    /// The memory class.
    pub fn memory_class(&self) -> MemoryClass {
        self.memory_class
    }

    pub(crate) fn decode(reader: &mut Reader) -> Result<Self> {
        let (byte_size, alignment) = (reader.read()?, reader.read()?);
        let [device, sync_mode, memory_class] = reader.read::<[u8; 3]>()?;
        reader.reserved(1)?;
        Self::new(
            byte_size,
            alignment,
            DeviceTag::from_tag(device)?,
            SyncMode::from_tag(sync_mode)?,
        )?
        .with_memory_class(MemoryClass::from_tag(memory_class)?)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put(self.byte_size);
        out.put(self.alignment);
        out.put([self.device.tag(), self.sync_mode.tag(), self.memory_class.tag(), 0]);
    }
}
