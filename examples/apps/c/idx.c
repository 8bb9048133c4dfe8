#include "idx.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Two zeros, 8 for unsigned bytes, the rank, and then each size in four big-endian bytes.
static const char *read_header(FILE *file, int64_t *shape, size_t *rank) {
    unsigned char word[4];
    if (fread(word, 4, 1, file) != 1 && ferror(file)) return strerror(errno);
    if (feof(file) || memcmp(word, "\0\0\10", 3) != 0 || word[3] == 0 || word[3] > BN_MAX_RANK) {
        return "it is not an IDX file of unsigned bytes";
    }
    *rank = word[3];
    for (size_t axis = 0; axis < *rank; axis++) {
        if (fread(word, 4, 1, file) != 1) return "its header is cut short";
        shape[axis] = (int64_t)word[0] << 24 | word[1] << 16 | word[2] << 8 | word[3];
    }
    return shape[0] == 0 ? "it is empty" : NULL;
}

// The buffer grows with what the file holds, whatever its header claims.
static const char *read_rest(FILE *file, unsigned char **data, size_t *size) {
    for (size_t capacity = 1 << 16; !feof(file); capacity *= 2) {
        unsigned char *grown = realloc(*data, capacity);
        if (!grown) return "it does not fit in memory";
        *data = grown;
        *size += fread(grown + *size, 1, capacity - *size, file);
        if (ferror(file)) return strerror(errno);
    }
    return NULL;
}

bn_tensor *read_idx(const char *path) {
    int64_t shape[BN_MAX_RANK];
    size_t rank = 0, size = 0;
    unsigned char *data = NULL;
    bn_tensor *tensor = NULL;

    FILE *file = fopen(path, "rb");
    const char *problem = file ? read_header(file, shape, &rank) : strerror(errno);
    if (!problem) problem = read_rest(file, &data, &size);
    if (!problem && bn_tensor_from_bytes(data, size, shape, rank, BN_UINT8, "cpu", &tensor)) {
        problem = bn_last_error();
    }
    if (problem) fprintf(stderr, "digits: cannot read %s: %s\n", path, problem);
    if (file) fclose(file);
    free(data);
    return tensor;
}
