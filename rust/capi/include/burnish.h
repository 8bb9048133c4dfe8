// Burnish's C API. Apache-2.0. cbindgen makes this file from rust/capi.
//
// Each function that can fail returns BN_OK or an error code, and bn_last_error() then says why.
// A result comes through the last argument. A handle there is NULL after an error, and otherwise
// the caller's to free. A handle is a number that is never used twice, so one that is null, freed
// or of the wrong kind gives BN_ERROR_HANDLE. Any other pointer must be NULL, which is an error
// unless stated, or valid for the size that comes with it. Text is UTF-8 with a zero at the end.
// A device is a name such as "cpu", "cuda:0", "vulkan:0" or "metal:0", or NULL for the one that the
// variable BURNISH_DEVICE names, and otherwise the best.
// Any thread may call any function with any handle.

#ifndef BURNISH_H
#define BURNISH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// In a `bn_port`, a size that is free, or depends on one that is.
#define BN_FREE_SIZE -1

// The most axes that a tensor has.
#define BN_MAX_RANK 32

// A loaded `.burnish` file.
typedef struct bn_program bn_program;

// An array on a device. It never changes.
typedef struct bn_tensor bn_tensor;

// `BN_OK`, or one of the `BN_ERROR_` codes.
typedef int32_t bn_status;

// One of the codes from `BN_NEGATIVE` to `BN_ISFINITE`. Rounding takes halves to the even side.
typedef int32_t bn_unary_op;

// One of the codes from `BN_ADD` to `BN_BITWISE_XOR`. A remainder has the divisor's sign.
typedef int32_t bn_binary_op;

// One of the codes from `BN_SUM` to `BN_LOGSUMEXP`. A variance divides by the count itself.
typedef int32_t bn_reduce_op;

// One of the codes from `BN_BOOL` to `BN_COMPLEX128`. Elements are in the machine's byte order. A
// bool takes one byte, and a complex number is its real and then its imaginary part.
typedef int32_t bn_dtype;

// An input, an output or a tensor of a program. Its pointers last until the program is freed.
typedef struct {
  const char *name;
  bn_dtype dtype;
  size_t rank;
  const int64_t *shape;
} bn_port;

#define BN_BOOL 1

#define BN_INT8 2

#define BN_INT16 3

#define BN_INT32 4

#define BN_INT64 5

#define BN_UINT8 6

#define BN_UINT16 7

#define BN_UINT32 8

#define BN_UINT64 9

#define BN_FLOAT16 10

#define BN_BFLOAT16 11

#define BN_FLOAT32 12

#define BN_FLOAT64 13

#define BN_COMPLEX64 14

#define BN_COMPLEX128 15

#define BN_OK 0

// A handle is null, has been freed, or is of another kind.
#define BN_ERROR_HANDLE 1

// Some other argument is null, or has a value that the function does not accept.
#define BN_ERROR_ARGUMENT 2

// A buffer is too short for the result. Nothing has been written to it.
#define BN_ERROR_BUFFER 3

#define BN_ERROR_SHAPE 4

#define BN_ERROR_DTYPE 5

// An index lies outside its axis. On a GPU, the next read reports it.
#define BN_ERROR_INDEX 6

// A device is missing or lost, or tensors are on different devices.
#define BN_ERROR_DEVICE 7

#define BN_ERROR_OUT_OF_MEMORY 8

// A program is truncated, altered, or newer than this library.
#define BN_ERROR_FORMAT 9

// A file cannot be read or written.
#define BN_ERROR_FILE 10

// A bug in Burnish.
#define BN_ERROR_INTERNAL 11

#define BN_NEGATIVE 100

#define BN_ABS 101

#define BN_SIGN 102

#define BN_SQRT 103

#define BN_RSQRT 104

#define BN_EXP 105

#define BN_EXPM1 106

#define BN_LOG 107

#define BN_LOG1P 108

#define BN_SIN 109

#define BN_COS 110

#define BN_TANH 111

#define BN_ERF 112

#define BN_SIGMOID 113

#define BN_RELU 114

#define BN_FLOOR 115

#define BN_CEIL 116

#define BN_TRUNC 117

#define BN_ROUND 118

#define BN_LOGICAL_NOT 119

#define BN_ISNAN 120

#define BN_ISFINITE 121

#define BN_ADD 200

#define BN_SUBTRACT 201

#define BN_MULTIPLY 202

#define BN_DIVIDE 203

#define BN_FLOOR_DIVIDE 204

#define BN_REMAINDER 205

#define BN_POW 206

#define BN_MAXIMUM 207

#define BN_MINIMUM 208

#define BN_EQUAL 209

#define BN_NOT_EQUAL 210

#define BN_LESS 211

#define BN_LESS_EQUAL 212

#define BN_GREATER 213

#define BN_GREATER_EQUAL 214

#define BN_LOGICAL_AND 215

#define BN_LOGICAL_OR 216

#define BN_BITWISE_AND 217

#define BN_BITWISE_OR 218

#define BN_BITWISE_XOR 219

#define BN_SUM 300

#define BN_PROD 301

#define BN_MEAN 302

#define BN_VAR 303

#define BN_STD 304

#define BN_MAX 305

#define BN_MIN 306

#define BN_ANY 307

#define BN_ALL 308

#define BN_LOGSUMEXP 309

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// How many devices can be used. There is always "cpu".
bn_status bn_device_count(size_t *out);

// The name of a device. The best has index 0. 32 bytes hold any name.
bn_status bn_device_name(size_t index, char *name, size_t capacity);

// Waits for a device's work, and reports any error in it.
bn_status bn_synchronize(const char *device);

// Sets how many threads share the CPU's work, the caller included. The default is one for each core.
bn_status bn_set_num_threads(int32_t count);

// Ends the CPU's worker threads, and frees the memory that is kept for reuse, as an app might when
// it goes to the background. Handles stay valid, and later calls start again what they need. Each
// other thread keeps its plans for operations, up to 16 MB, until it ends.
bn_status bn_release_resources(void);

// Why the last call that failed on this thread did so, or "". The text lasts until the next one
// fails, as freeing NULL does, so read it before cleaning up.
const char *bn_last_error(void);

// The library's version, such as "0.1.0".
const char *bn_version(void);

// A function of each element.
bn_status bn_unary(bn_unary_op op, const bn_tensor *x, bn_tensor **out);

// A function of each pair of elements. Shapes broadcast and dtypes promote, as in Python.
bn_status bn_binary(bn_binary_op op, const bn_tensor *a, const bn_tensor *b, bn_tensor **out);

// `a` where `condition` holds, and `b` elsewhere.
bn_status bn_where(const bn_tensor *condition,
                   const bn_tensor *a,
                   const bn_tensor *b,
                   bn_tensor **out);

// Reduces over `count` axes, or over all if `axes` is NULL and `count` is 0. Here and below, a
// negative axis counts from the end.
bn_status bn_reduce(bn_reduce_op op,
                    const bn_tensor *x,
                    const int64_t *axes,
                    size_t count,
                    bool keepdims,
                    bn_tensor **out);

// The int64 position of the first greatest element along `axis`, which is removed.
bn_status bn_argmax(const bn_tensor *x, int64_t axis, bn_tensor **out);

bn_status bn_argmin(const bn_tensor *x, int64_t axis, bn_tensor **out);

bn_status bn_softmax(const bn_tensor *x, int64_t axis, bn_tensor **out);

// NumPy's `matmul`.
bn_status bn_matmul(const bn_tensor *a, const bn_tensor *b, bn_tensor **out);

// NumPy's `astype`.
bn_status bn_cast(const bn_tensor *x, bn_dtype dtype, bn_tensor **out);

// One size may be -1, for whatever is left.
bn_status bn_reshape(const bn_tensor *x, const int64_t *shape, size_t rank, bn_tensor **out);

// Axis `i` of the result is axis `axes[i]` of `x`.
bn_status bn_permute(const bn_tensor *x, const int64_t *axes, size_t rank, bn_tensor **out);

bn_status bn_broadcast_to(const bn_tensor *x, const int64_t *shape, size_t rank, bn_tensor **out);

// Python's `start:stop:step` along `axis`. INT64_MIN and INT64_MAX stand for the two ends.
bn_status bn_slice(const bn_tensor *x,
                   int64_t axis,
                   int64_t start,
                   int64_t stop,
                   int64_t step,
                   bn_tensor **out);

// NumPy's `take`: `axis` is replaced by the axes of the integer `indices`.
bn_status bn_take(const bn_tensor *x, const bn_tensor *indices, int64_t axis, bn_tensor **out);

// Joins `count` tensors along `axis`.
bn_status bn_concat(bn_tensor *const *parts, size_t count, int64_t axis, bn_tensor **out);

// Reads a `.burnish` file, checks all of it, and puts its tensors on `device`.
bn_status bn_program_load(const char *path, const char *device, bn_program **out);

// The same for a file's bytes, which the caller may free afterwards.
bn_status bn_program_from_bytes(const void *data,
                                size_t size,
                                const char *device,
                                bn_program **out);

// Frees the handle. A run that is under way finishes.
bn_status bn_program_free(bn_program *program);

bn_status bn_program_input_count(const bn_program *program, size_t *out);

bn_status bn_program_input(const bn_program *program, size_t index, bn_port *out);

bn_status bn_program_output_count(const bn_program *program, size_t *out);

bn_status bn_program_output(const bn_program *program, size_t index, bn_port *out);

// How many weights, constants and pieces of state it has.
bn_status bn_program_tensor_count(const bn_program *program, size_t *out);

bn_status bn_program_tensor(const bn_program *program, size_t index, bn_port *out);

// Runs it on a tensor for each input, in order and from any device, and writes a new handle for
// each output. It compiles at the first call with each batch size. Runs of a program that writes
// state take turns. After an error, the state is as it was and `outputs` is untouched. But a
// GPU reports a bad index only at the next read, and may have written the state by then.
bn_status bn_program_run(bn_program *program,
                         bn_tensor *const *inputs,
                         size_t input_count,
                         bn_tensor **outputs,
                         size_t output_capacity);

// The value that one of its tensors has now.
bn_status bn_program_get_tensor(const bn_program *program, const char *name, bn_tensor **out);

// Gives one of its tensors a value of the same shape and dtype, from any device.
bn_status bn_program_set_tensor(bn_program *program, const char *name, const bn_tensor *value);

// Writes it as a `.burnish` file, with its tensors as they are now. After an error, a file that
// was at `path` is whole.
bn_status bn_program_save(const bn_program *program, const char *path);

// A copy of `size` bytes, which are all of the tensor's elements in row-major order. With a rank of
// 0, `shape` may be NULL.
bn_status bn_tensor_from_bytes(const void *data,
                               size_t size,
                               const int64_t *shape,
                               size_t rank,
                               bn_dtype dtype,
                               const char *device,
                               bn_tensor **out);

// Copies the elements to `buffer` in row-major order. They take `bn_tensor_byte_size` bytes.
bn_status bn_tensor_to_bytes(const bn_tensor *x, void *buffer, size_t capacity);

bn_status bn_tensor_byte_size(const bn_tensor *x, size_t *out);

bn_status bn_tensor_dtype(const bn_tensor *x, bn_dtype *out);

bn_status bn_tensor_rank(const bn_tensor *x, size_t *out);

// Writes the size of each axis. `capacity` counts elements.
bn_status bn_tensor_shape(const bn_tensor *x, int64_t *shape, size_t capacity);

// The name of its device.
bn_status bn_tensor_device(const bn_tensor *x, char *name, size_t capacity);

// The same elements on another device.
bn_status bn_tensor_to_device(const bn_tensor *x, const char *device, bn_tensor **out);

// Frees the handle. Tensors that were made from it keep their values.
bn_status bn_tensor_free(bn_tensor *x);

// `value` everywhere.
bn_status bn_full(double value,
                  const int64_t *shape,
                  size_t rank,
                  bn_dtype dtype,
                  const char *device,
                  bn_tensor **out);

// `start, start + step, ...`, up to `stop` and without it.
bn_status bn_arange(double start,
                    double stop,
                    double step,
                    bn_dtype dtype,
                    const char *device,
                    bn_tensor **out);

// Floats from 0 up to 1, as Python's `bn.random.Generator(seed).uniform` first gives them.
bn_status bn_random_uniform(uint64_t seed,
                            const int64_t *shape,
                            size_t rank,
                            bn_dtype dtype,
                            const char *device,
                            bn_tensor **out);

// Floats from the standard normal distribution.
bn_status bn_random_normal(uint64_t seed,
                           const int64_t *shape,
                           size_t rank,
                           bn_dtype dtype,
                           const char *device,
                           bn_tensor **out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BURNISH_H */
