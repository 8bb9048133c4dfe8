// Helpers that the driver and the compiler share.
#pragma once
#include <cstdlib>
#include <cstring>
#include <string>

#include "include/abi.h"

inline std::string text_setting(const char* name, const char* otherwise = "") {
    const char* value = getenv(name);
    return value && *value ? value : otherwise;
}

inline size_t setting(const char* name, size_t otherwise) {
    std::string value = text_setting(name);
    return value.empty() ? otherwise : std::stoull(value);
}

// Whether a test has asked for this part to give wrong numbers.
inline bool is_wrong(const std::string& part) {
    return ("," + text_setting("FAKE_CUDA_WRONG") + ",").find("," + part + ",") != std::string::npos;
}

inline size_t arch() { return setting("FAKE_CUDA_ARCH", 90); }

inline std::string temporary_name() { return text_setting("TMPDIR", "/tmp") + "/fake-cuda-XXXXXX"; }
