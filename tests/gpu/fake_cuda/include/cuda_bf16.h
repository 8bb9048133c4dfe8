// Bfloat16, as far as storing and converting it goes.
#pragma once
#include "narrow.h"

using __nv_bfloat16 = sim::BFloat16;

struct alignas(4) __nv_bfloat162 {
    __nv_bfloat16 x, y;
};
