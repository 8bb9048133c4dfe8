// Float16, as far as storing and converting it goes.
#pragma once
#include "narrow.h"

using __half = sim::Float16;

struct alignas(4) __half2 {
    __half x, y;
};
