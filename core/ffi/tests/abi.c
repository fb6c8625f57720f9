// Tests of the C ABI, run in an empty directory. `run.sh` builds them under AddressSanitizer.

#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hry.h"

#define CHECK(condition)                                                                   \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #condition,         \
                    hurray_last_error());                                                  \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)
#define OK(call) CHECK((call) == HURRAY_OK)
#define FAILS(call, status, mention) \
    CHECK((call) == (status) && strstr(hurray_last_error(), mention))
#define TEXT(literal) (const uint8_t *)(literal), sizeof(literal) - 1
#define SIZES(...) ((const uint64_t[]){__VA_ARGS__})
#define DESCRIBE(...) describe((HurrayDescriptorFields){__VA_ARGS__})
#define VECTOR(length, ...) \
    DESCRIBE(.element_type = HURRAY_TYPE_UINT8, .rank = 1, .shape = SIZES(length), __VA_ARGS__)
#define SHARD(length, at, ...) \
    VECTOR(length, .parent_shape = SIZES(4), .shard_offset = SIZES(at), __VA_ARGS__)
#define HEAD(rule, count) \
    VECTOR(4, .layout = HURRAY_LAYOUT_COMPOSITE, .composition = rule, .member_count = count)

static const uint8_t BYTES[] = {1, 2, 3, 4};
static const HurrayIoSlice PAIR = {BYTES, 2}, ALL = {BYTES, 4};

static HurrayDescriptor *made[256];
static size_t made_count;

static const HurrayDescriptor *describe(HurrayDescriptorFields fields) {
    OK(hurray_descriptor_new(&fields, &made[made_count]));
    return made[made_count++];
}

static HurrayCompositeNode tensor(const char *name, const HurrayDescriptor *descriptor,
                                  const HurrayIoSlice *payload) {
    // A tensor's `member_count` is ignored.
    return (HurrayCompositeNode){HURRAY_ITEM_TENSOR, (const uint8_t *)name, strlen(name),
                                 descriptor, payload, 1, 99};
}

static HurrayCompositeNode head(const char *name, const HurrayDescriptor *descriptor,
                                uint32_t members) {
    // A head's payloads are ignored, so they may dangle.
    return (HurrayCompositeNode){HURRAY_ITEM_COMPOSITE, (const uint8_t *)name, strlen(name),
                                 descriptor, (const HurrayIoSlice *)8, 99, members};
}

typedef struct {
    uint8_t bytes[1 << 18];
    size_t len, limit;
    const uint8_t *last_large;
    int failures;
} Memory;

static Memory memory;

static int32_t collect(void *context, const uint8_t *bytes, size_t len) {
    Memory *to = context;
    if (to->len + len > to->limit) return ++to->failures;
    memcpy(to->bytes + to->len, bytes, len);
    to->len += len;
    if (len >= 1 << 16) to->last_large = bytes;
    return 0;
}

static HurrayWriter *to_memory(uint32_t flags, size_t limit) {
    HurrayWriter *writer;
    memory = (Memory){.limit = limit ? limit : sizeof memory.bytes};
    OK(hurray_writer_new(collect, &memory, flags, &writer));
    return writer;
}

static int files_here(void) {
    DIR *directory = opendir(".");
    int count = -2;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static void descriptors_keep_every_section(void) {
    HurrayIoSlice wire, again;
    OK(hurray_descriptor_encode(
        DESCRIBE(.element_type = HURRAY_TYPE_FLOAT32, .rank = 2, .shape = SIZES(3, 4)), &wire));
    CHECK(wire.len == 61 && !memcmp(wire.ptr, "HRRY", 4));

    const uint32_t morton_bits[] = {1, 4};
    OK(hurray_descriptor_encode(
        DESCRIBE(.element_type = HURRAY_TYPE_INT8, .rank = 2, .shape = SIZES(2, 16),
                 .layout = HURRAY_LAYOUT_MORTON,
                 .layout_fields = {(const uint8_t *)morton_bits, sizeof morton_bits},
                 .buffer_sizes = SIZES(32, 8, 16), .buffer_count = 3,
                 .parent_shape = SIZES(8, 16), .shard_offset = SIZES(6, 0),
                 .quantization = {.scheme = HURRAY_QUANTIZATION_PER_BLOCK_AFFINE, .axis = 1,
                                  .block_size = 8, .scale_type = HURRAY_TYPE_FLOAT16,
                                  .scale_buffer = 1, .zero_point_buffer = 2},
                 .statistics = {.mask = HURRAY_STATISTICS_VALUE_RANGE | HURRAY_STATISTICS_NAN_INF,
                                .value_min = -2, .value_max = 5, .has_inf = 1}),
        &wire));
    HurrayDescriptor *decoded;
    HurrayDescriptorFields fields;
    OK(hurray_descriptor_decode(wire.ptr, wire.len, &decoded));
    OK(hurray_descriptor_fields(decoded, &fields));
    CHECK(fields.shape[1] == 16 && fields.shard_offset[0] == 6 && fields.buffer_sizes[2] == 16);
    CHECK(fields.quantization.block_size == 8 && fields.quantization.zero_point_buffer == 2);
    CHECK(fields.statistics.value_min == -2 && fields.statistics.has_inf);
    OK(hurray_descriptor_encode(describe(fields), &again));
    CHECK(again.len == wire.len && !memcmp(again.ptr, wire.ptr, wire.len));
    hurray_descriptor_free(decoded);

    FAILS(hurray_descriptor_decode(wire.ptr, wire.len - 1, &decoded), HURRAY_ERR_INVALID, "descr");
    CHECK(decoded == NULL);
    FAILS(hurray_descriptor_new(&(HurrayDescriptorFields){0}, &decoded), HURRAY_ERR_INVALID, "type");
}

static void write_nested(HurrayWriter *writer) {
    const HurrayCompositeNode nodes[] = {
        head("group", HEAD(HURRAY_COMPOSITION_GROUP, 2), 2),
        head("sum", HEAD(HURRAY_COMPOSITION_OVERLAY_ADD, 2), 2),
        tensor("base", SHARD(4, 0, .role = HURRAY_ROLE_BASE), &ALL),
        tensor("patch", SHARD(2, 1, .role = HURRAY_ROLE_CORRECTION), &PAIR),
        tensor("größe", VECTOR(4, ), &ALL),
    };
    OK(hurray_writer_write_composite(writer, nodes, 5));
}

static void check_nested(const HurrayReader *reader) {
    size_t count;
    HurrayCompositeNode node;
    uint8_t read[2];
    OK(hurray_reader_node_count(reader, &count));
    OK(hurray_reader_node(reader, 1, &node));
    CHECK(count == 5 && node.kind == HURRAY_ITEM_COMPOSITE && node.member_count == 2);
    OK(hurray_reader_read(reader, 4, 0, 2, read, 2));
    CHECK(read[0] == 3 && read[1] == 4);
    FAILS(hurray_reader_read(reader, 4, 0, 3, read, 2), HURRAY_ERR_INVALID, "past");
    FAILS(hurray_reader_read(reader, 4, 0, UINT64_MAX, read, 2), HURRAY_ERR_INVALID, "past");
    FAILS(hurray_reader_read(reader, 1, 0, 0, read, 2), HURRAY_ERR_NOT_FOUND, "buffer 0");
    FAILS(hurray_reader_node(reader, 5, &node), HURRAY_ERR_NOT_FOUND, "node 5");
}

static void files_and_streams_read_back(void) {
    for (uint32_t stream = 0; stream <= HURRAY_WRITE_STREAM; stream++) {
        HurrayWriter *writers[2] = {to_memory(stream, 0)};
        HurrayReader *readers[2];
        OK(hurray_writer_open("nested", stream | HURRAY_WRITE_OVERWRITE, &writers[1]));
        for (int at = 0; at < 2; at++) {
            write_nested(writers[at]);
            OK(hurray_writer_finish(writers[at]));
            FAILS(hurray_writer_finish(writers[at]), HURRAY_ERR_INVALID, "finished");
            hurray_writer_free(writers[at]);
        }
        OK(hurray_reader_new(memory.bytes, memory.len, &readers[0]));
        OK(hurray_reader_open("nested", &readers[1]));
        for (int at = 0; at < 2; at++) {
            size_t index;
            check_nested(readers[at]);
            OK(stream ? hurray_reader_find(readers[at], TEXT("4"), &index)
                      : hurray_reader_find(readers[at], TEXT("größe"), &index));
            CHECK(index == 4);
            hurray_reader_free(readers[at]);
        }
        for (size_t len = 1; len < memory.len; len += stream ? 1 : 61) {
            CHECK(hurray_reader_new(memory.bytes, len, &readers[0]) == HURRAY_ERR_INVALID);
        }
    }
    remove("nested");
}

static void kv_values_read_back(void) {
    const HurrayKvValue words[] = {{HURRAY_KV_STRING, .bytes = {TEXT("a")}}, {.kind = HURRAY_KV_STRING}};
    const HurrayKvValue values[] = {
        {HURRAY_KV_STRING, .bytes = {TEXT("text")}},
        {HURRAY_KV_INT64, .int64 = INT64_MIN},
        {HURRAY_KV_UINT64, .uint64 = UINT64_MAX},
        {HURRAY_KV_FLOAT64, .float64 = 0.5},
        {HURRAY_KV_BOOL, .boolean = 1},
        {HURRAY_KV_BYTES, .bytes = {TEXT("\xff\0")}},
        {HURRAY_KV_ARRAY, .item_kind = HURRAY_KV_STRING, .items = words, .item_count = 2},
    };
    const HurrayKvValue mixed = {HURRAY_KV_ARRAY, .item_kind = HURRAY_KV_STRING, .items = values,
                                 .item_count = 2};
    HurrayKvValue cycle = {HURRAY_KV_ARRAY, .item_kind = HURRAY_KV_ARRAY, .item_count = 1};
    cycle.items = &cycle;
    const HurrayKvValue *refused[] = {values, &mixed, &cycle};
    const char *mentions[] = {"twice", "mixes", "arrays"};
    for (int at = 0; at < 3; at++) {
        HurrayWriter *writer = to_memory(0, 0);
        OK(hurray_writer_write_kv(writer, TEXT("a"), values));
        FAILS(hurray_writer_write_kv(writer, (const uint8_t *)"azz" + at, 1, refused[at]),
              HURRAY_ERR_INVALID, mentions[at]);
        FAILS(hurray_writer_finish(writer), HURRAY_ERR_IO, "earlier");
        hurray_writer_free(writer);
    }
    const uint8_t *keys = (const uint8_t *)"abcdefg";
    HurrayWriter *writer = to_memory(0, 0);
    for (int at = 0; at < 7; at++) OK(hurray_writer_write_kv(writer, keys + at, 1, &values[at]));
    OK(hurray_writer_finish(writer));
    hurray_writer_free(writer);

    HurrayReader *reader;
    HurrayIoSlice key;
    HurrayKvValue read[7];
    size_t count;
    OK(hurray_reader_new(memory.bytes, memory.len, &reader));
    OK(hurray_reader_kv_count(reader, &count));
    CHECK(count == 7);
    for (int at = 0; at < 7; at++) {
        OK(hurray_reader_kv(reader, at, &key, &read[at]));
        CHECK(key.len == 1 && key.ptr[0] == keys[at] && read[at].kind == values[at].kind);
    }
    CHECK(!memcmp(read[0].bytes.ptr, "text", 4) && read[1].int64 == INT64_MIN);
    CHECK(read[2].uint64 == UINT64_MAX && read[3].float64 == 0.5 && read[4].boolean);
    CHECK(read[5].bytes.len == 2 && read[6].item_count == 2 && read[6].items[0].bytes.ptr[0] == 'a');
    hurray_reader_free(reader);
}

static void bad_trees_write_nothing(void) {
#define REFUSED(status, mention, ...)                                                       \
    do {                                                                                    \
        const HurrayCompositeNode nodes[] = {__VA_ARGS__};                                  \
        HurrayWriter *writer = to_memory(0, 0);                                             \
        FAILS(hurray_writer_write_composite(writer, nodes, sizeof nodes / sizeof *nodes),   \
              status, mention);                                                             \
        FAILS(hurray_writer_finish(writer), HURRAY_ERR_IO, "earlier");                      \
        hurray_writer_free(writer);                                                         \
        CHECK(memory.len == 0);                                                             \
    } while (0)
    const HurrayDescriptor *partition = HEAD(HURRAY_COMPOSITION_PARTITION, 2);
    const HurrayCompositeNode top = head("w", partition, 2), a = tensor("a", SHARD(2, 0, ), &PAIR),
                              b = tensor("b", SHARD(2, 2, ), &PAIR),
                              link = head("g", HEAD(HURRAY_COMPOSITION_GROUP, 1), 1);
    const HurrayIoSlice one = {BYTES, 1}, null_bytes = {NULL, 2}, absurd = {BYTES, SIZE_MAX};
    REFUSED(HURRAY_ERR_INVALID, "lacks", top, a);
    REFUSED(HURRAY_ERR_INVALID, "follow the last", top, a, b, a);
    REFUSED(HURRAY_ERR_INVALID, "announces 2", head("w", partition, 1), a);
    REFUSED(HURRAY_ERR_INVALID, "bytes", top, a, tensor("b", b.descriptor, &ALL));
    REFUSED(HURRAY_ERR_INVALID, "buffer",
            tensor("short", VECTOR(4, .buffer_sizes = SIZES(2), .buffer_count = 1), &PAIR));
    REFUSED(HURRAY_ERR_INVALID, "overlap", top, a, tensor("b", SHARD(2, 1, ), &PAIR));
    REFUSED(HURRAY_ERR_INVALID, "gap", top, a, tensor("b", SHARD(1, 3, ), &one));
    REFUSED(HURRAY_ERR_INVALID, "base first", head("w", HEAD(HURRAY_COMPOSITION_OVERLAY_ADD, 2), 2),
            tensor("a", SHARD(2, 0, .role = HURRAY_ROLE_CORRECTION), &PAIR),
            tensor("b", SHARD(4, 0, .role = HURRAY_ROLE_BASE), &ALL));
    REFUSED(HURRAY_ERR_INVALID, "has buffers", head("w", a.descriptor, 0));
    REFUSED(HURRAY_ERR_INVALID, "a head's", tensor("w", partition, &PAIR));
    REFUSED(HURRAY_ERR_INVALID, "deeper", link, link, link, link, link, link, link, link, link, a);
    REFUSED(HURRAY_ERR_INVALID, "twice", top, a, tensor("a", b.descriptor, &PAIR));
    REFUSED(HURRAY_ERR_INVALID, "name", top, a, tensor("", b.descriptor, &PAIR));
    REFUSED(HURRAY_ERR_INVALID, "length", tensor("a", a.descriptor, &absurd));
    REFUSED(HURRAY_ERR_INVALID, "kind 7", {7, .descriptor = partition});
    REFUSED(HURRAY_ERR_UTF8, "node 2", top, a, tensor("\xff", b.descriptor, &PAIR));
    REFUSED(HURRAY_ERR_NULL_POINTER, "descriptor", {0});
    REFUSED(HURRAY_ERR_NULL_POINTER, "payloads", tensor("a", a.descriptor, NULL));
    REFUSED(HURRAY_ERR_NULL_POINTER, "payloads", tensor("a", a.descriptor, &null_bytes));
}

static void streams_ignore_names(void) {
    HurrayWriter *writer = to_memory(HURRAY_WRITE_STREAM, 0);
    OK(hurray_writer_write_tensor(writer, NULL, 5, VECTOR(4, ), &ALL, 1));
    CHECK(!memcmp(memory.bytes + memory.len - 4, BYTES, 4));
    FAILS(hurray_writer_write_kv(writer, TEXT("k"), NULL), HURRAY_ERR_INVALID, "no KV");
    hurray_writer_free(writer);
}

static void payloads_are_borrowed_and_failures_tear(void) {
    static uint8_t large[100000];
    const HurrayIoSlice payload = {large, sizeof large};
    const HurrayDescriptor *descriptor = VECTOR(sizeof large, );
    for (uint32_t stream = 0; stream <= HURRAY_WRITE_STREAM; stream++) {
        HurrayWriter *writer = to_memory(stream, 150000);
        OK(hurray_writer_write_tensor(writer, TEXT("a"), descriptor, &payload, 1));
        CHECK(memory.last_large == large);
        FAILS(hurray_writer_write_tensor(writer, TEXT("b"), descriptor, &payload, 1), HURRAY_ERR_IO,
              "callback returned 1");
        const size_t written = memory.len;
        memory.limit = sizeof memory.bytes;
        FAILS(hurray_writer_write_tensor(writer, TEXT("c"), VECTOR(4, ), &ALL, 1), HURRAY_ERR_IO, "earlier");
        FAILS(hurray_writer_finish(writer), HURRAY_ERR_IO, "earlier");
        hurray_writer_free(writer);
        CHECK(memory.len == written && memory.failures == 1);
    }
}

static void paths_appear_whole_and_replace_nothing(void) {
    HurrayWriter *first, *second, *third;
    OK(hurray_writer_open("out", 0, &first));
    write_nested(first);
    hurray_writer_free(first);
    CHECK(files_here() == 0);

    OK(hurray_writer_open("out", HURRAY_WRITE_SYNC, &first));
    OK(hurray_writer_open("out", 0, &second));
    write_nested(first);
    OK(hurray_writer_finish(first));
    CHECK(hurray_writer_finish(second) == HURRAY_ERR_EXISTS);
    FAILS(hurray_writer_open("out", 0, &third), HURRAY_ERR_EXISTS, "out");
    OK(hurray_writer_open("out", HURRAY_WRITE_OVERWRITE, &third));
    CHECK(hurray_writer_write_tensor(third, TEXT("a"), VECTOR(4, ), &PAIR, 1) == HURRAY_ERR_INVALID);
    FAILS(hurray_writer_finish(third), HURRAY_ERR_IO, "earlier");
    hurray_writer_free(first);
    hurray_writer_free(second);
    hurray_writer_free(third);

    HurrayReader *reader;
    OK(hurray_reader_open("out", &reader));
    check_nested(reader);
    hurray_reader_free(reader);
    CHECK(files_here() == 1);
    FAILS(hurray_reader_open("absent", &reader), HURRAY_ERR_NOT_FOUND, "absent");
}

static void a_link_keeps_pointing_at_the_file(void) {
    HurrayWriter *writer;
    HurrayReader *reader;
    size_t count;
    CHECK(symlink("out", "link") == 0);
    OK(hurray_writer_open("link", HURRAY_WRITE_OVERWRITE, &writer));
    OK(hurray_writer_write_tensor(writer, TEXT("a"), VECTOR(4, ), &ALL, 1));
    OK(hurray_writer_finish(writer));
    OK(hurray_reader_open("out", &reader));
    OK(hurray_reader_node_count(reader, &count));
    CHECK(count == 1);
    hurray_writer_free(writer);
    hurray_reader_free(reader);
}

static void strides_are_never_ignored(void) {
    const HurrayDescriptorFields fields = {.element_type = HURRAY_TYPE_UINT8, .rank = 1,
                                           .shape = SIZES(2), .strides = (const int64_t[]){2}};
    HurrayDescriptor *descriptor;
    FAILS(hurray_descriptor_new(&fields, &descriptor), HURRAY_ERR_INVALID, "HURRAY_LAYOUT_STRIDED");
}

static void null_pointers_are_reported(void) {
    HurrayWriter *writer;
    HurrayReader *reader;
    HurrayDescriptor *descriptor;
    size_t count;
    FAILS(hurray_descriptor_new(NULL, &descriptor), HURRAY_ERR_NULL_POINTER, "fields");
    FAILS(hurray_descriptor_decode(BYTES, 4, NULL), HURRAY_ERR_NULL_POINTER, "out");
    FAILS(hurray_writer_open(NULL, 0, &writer), HURRAY_ERR_NULL_POINTER, "path");
    FAILS(hurray_writer_new(NULL, NULL, 0, &writer), HURRAY_ERR_NULL_POINTER, "write");
    FAILS(hurray_writer_write_composite(NULL, NULL, 1), HURRAY_ERR_NULL_POINTER, "writer");
    FAILS(hurray_writer_finish(NULL), HURRAY_ERR_NULL_POINTER, "writer");
    FAILS(hurray_reader_new(NULL, 9, &reader), HURRAY_ERR_NULL_POINTER, "bytes");
    FAILS(hurray_reader_node_count(NULL, &count), HURRAY_ERR_NULL_POINTER, "reader");
    hurray_descriptor_free(NULL);
    hurray_writer_free(NULL);
    hurray_reader_free(NULL);
}

int main(void) {
    descriptors_keep_every_section();
    files_and_streams_read_back();
    kv_values_read_back();
    bad_trees_write_nothing();
    streams_ignore_names();
    payloads_are_borrowed_and_failures_tear();
    paths_appear_whole_and_replace_nothing();
    a_link_keeps_pointing_at_the_file();
    strides_are_never_ignored();
    null_pointers_are_reported();
    while (made_count) hurray_descriptor_free(made[--made_count]);
    puts("ok");
}
