// Reads MNIST's file format, IDX.
#ifndef IDX_H
#define IDX_H

#include <burnish.h>

// Gives the file's unsigned bytes as a tensor on the CPU, or prints the reason and gives NULL.
bn_tensor *read_idx(const char *path);

#endif
