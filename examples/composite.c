// Writes a 4 x 3 tensor named `weight` as a partition of two members. See docs/c.md.

#include <stdio.h>
#include <string.h>

#include "hry.h"

static HurrayCompositeNode named(const char *name, const HurrayDescriptor *descriptor) {
    HurrayCompositeNode node = {0};
    node.name = (const uint8_t *)name;
    node.name_len = strlen(name);
    node.descriptor = descriptor;
    return node;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s OUT\n", argv[0]);
        return 2;
    }
    const float top[2][3] = {{1, 2, 3}, {4, 5, 6}}, bottom[2][3] = {{7, 8, 9}, {10, 11, 12}};
    const uint64_t whole[] = {4, 3}, half[] = {2, 3}, offsets[2][2] = {{0, 0}, {2, 0}};
    const HurrayIoSlice payloads[] = {
        {(const uint8_t *)top, sizeof top},
        {(const uint8_t *)bottom, sizeof bottom},
    };

    HurrayDescriptor *head = NULL, *members[2] = {NULL, NULL};
    HurrayStatus status = hurray_descriptor_new(
        &(HurrayDescriptorFields){
            .element_type = HURRAY_TYPE_FLOAT32,
            .rank = 2,
            .shape = whole,
            .layout = HURRAY_LAYOUT_COMPOSITE,
            .composition = HURRAY_COMPOSITION_PARTITION,
            .member_count = 2,
        },
        &head);
    for (int member = 0; member < 2 && !status; member++) {
        status = hurray_descriptor_new(
            &(HurrayDescriptorFields){
                .element_type = HURRAY_TYPE_FLOAT32,
                .rank = 2,
                .shape = half,
                .parent_shape = whole,
                .shard_offset = offsets[member],
            },
            &members[member]);
    }

    // In pre-order: the head, then its members.
    HurrayCompositeNode nodes[] = {
        named("weight", head),
        named("weight.top", members[0]),
        named("weight.bottom", members[1]),
    };
    nodes[0].kind = HURRAY_ITEM_COMPOSITE;
    nodes[0].member_count = 2;
    for (int member = 0; member < 2; member++) {
        nodes[1 + member].payloads = &payloads[member];
        nodes[1 + member].payload_count = 1;
    }

    HurrayWriter *writer = NULL;
    if (!status) status = hurray_writer_open(argv[1], HURRAY_WRITE_OVERWRITE, &writer);
    if (!status) status = hurray_writer_write_composite(writer, nodes, 3);
    if (!status) status = hurray_writer_finish(writer);
    if (status) fprintf(stderr, "%s\n", hurray_last_error());

    hurray_writer_free(writer);
    hurray_descriptor_free(head);
    hurray_descriptor_free(members[0]);
    hurray_descriptor_free(members[1]);
    return status ? 1 : 0;
}
