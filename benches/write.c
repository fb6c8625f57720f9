// Times writing 1 GiB through the C ABI beside one plain write, and shows the memory it adds.

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "hry.h"

enum { RUNS = 7 };
static const uint64_t SIZE = 1 << 30;

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static int plain(const char *path, const uint8_t *data) {
    FILE *file = fopen(path, "wbx");
    return !file || fwrite(data, 1, SIZE, file) != SIZE || fclose(file);
}

static int hurray(const char *path, const uint8_t *data) {
    const HurrayDescriptorFields fields = {.element_type = HURRAY_TYPE_UINT8, .rank = 1, .shape = &SIZE};
    HurrayDescriptor *descriptor = NULL;
    HurrayWriter *writer = NULL;
    const int failed = hurray_descriptor_new(&fields, &descriptor) ||
                       hurray_writer_open(path, 0, &writer) ||
                       hurray_writer_write_tensor(writer, (const uint8_t *)"t", 1, descriptor,
                                                  &(HurrayIoSlice){data, SIZE}, 1) ||
                       hurray_writer_finish(writer);
    hurray_writer_free(writer);
    hurray_descriptor_free(descriptor);
    return failed;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) * 2 - 1;
}

int main(int argc, char **argv) {
    uint8_t *data = malloc(SIZE);
    if (argc != 2 || !data) {
        fprintf(stderr, "usage: %s NEW_FILE\n", argv[0]);
        return 2;
    }
    memset(data, 7, SIZE);
    const long before = peak_kib();
    double times[2][RUNS];
    for (int run = 0; run < 2 * RUNS; run++) {
        const double start = milliseconds();
        if ((run % 2 ? hurray : plain)(argv[1], data)) {
            fprintf(stderr, "cannot write %s %s\n", argv[1], hurray_last_error());
            return 1;
        }
        times[run % 2][run / 2] = milliseconds() - start;
        remove(argv[1]);
    }
    for (int way = 0; way < 2; way++) qsort(times[way], RUNS, sizeof(double), ascending);
    printf("plain write %.0f ms, hry %.0f ms, added memory %ld KiB\n", times[0][RUNS / 2],
           times[1][RUNS / 2], peak_kib() - before);
}
