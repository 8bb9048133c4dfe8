/* Calls a program from C as an application does: bytes in, a run, bytes out. */
#include "burnish.h"

typedef struct {
  const void *data;
  size_t size;
  const int64_t *shape;
  size_t rank;
} input;

bn_status loop(bn_program *program, const input *inputs, size_t count, void *result,
               size_t capacity, size_t calls) {
  bn_tensor *tensors[count], *output;
  bn_port ports[count];
  bn_status status = BN_OK;
  for (size_t i = 0; i < count && !status; i++) status = bn_program_input(program, i, &ports[i]);
  while (calls-- && !status) {
    size_t made = 0;
    while (made < count && !status) {
      const input *in = &inputs[made];
      status = bn_tensor_from_bytes(in->data, in->size, in->shape, in->rank, ports[made].dtype,
                                    "cpu", &tensors[made]);
      if (!status) made++;
    }
    if (!status) status = bn_program_run(program, tensors, count, &output, 1);
    if (!status) {
      status = bn_tensor_to_bytes(output, result, capacity);
      bn_tensor_free(output);
    }
    while (made) bn_tensor_free(tensors[--made]);
  }
  return status;
}
