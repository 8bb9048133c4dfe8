// A module map takes a path, and this makes the compiler search for the header instead.
#include <burnish.h>
