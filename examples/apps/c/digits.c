// Classifies digits with an exported model, and fine-tunes it through an exported training step.
// docs/c-api.md says how to build it. BURNISH_DEVICE chooses the device.

#include <burnish.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "idx.h"

#define CLASSES 10
#define DEFAULT_BATCH 32

static const char USAGE[] =
    "usage: digits classify CLASSIFIER IMAGES [BATCH]\n"
    "       digits tune CLASSIFIER STEP IMAGES LABELS OUTPUT [BATCH]\n";

static void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("digits: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\n", stderr);
    va_end(arguments);
    exit(1);
}

static void check(bn_status status) {
    if (status != BN_OK) fail("%s", bn_last_error());
}

// `text` may be NULL, as the last of argv is.
static int64_t batch_size(const char *text) {
    if (!text) return DEFAULT_BATCH;
    char *end;
    long long size = strtoll(text, &end, 10);
    if (*end || size < 1 || size > INT32_MAX) {
        fail("expected a batch size from 1 to %" PRId32 ", got \"%s\"", INT32_MAX, text);
    }
    return size;
}

static bn_tensor *read_data(const char *path, int64_t *count) {
    int64_t shape[BN_MAX_RANK];
    bn_tensor *data = read_idx(path);
    if (!data) exit(1);
    check(bn_tensor_shape(data, shape, BN_MAX_RANK));
    *count = shape[0];
    return data;
}

// Loads a program whose one output is float32: a row of scores for each image, or else one loss.
static bn_program *load(const char *path, bool gives_scores) {
    bn_program *program;
    size_t outputs;
    bn_port port;
    check(bn_program_load(path, NULL, &program));
    check(bn_program_output_count(program, &outputs));
    if (outputs != 1) fail("expected %s to have one output, got %zu", path, outputs);
    check(bn_program_output(program, 0, &port));
    bool fits = gives_scores ? port.rank == 2 && port.shape[1] == CLASSES : port.rank == 0;
    if (!fits || port.dtype != BN_FLOAT32) {
        fail("expected %s to give %s in float32, and its output \"%s\" is not that", path,
             gives_scores ? "ten scores for each image" : "one loss", port.name);
    }
    return program;
}

// Runs `program` on up to `batch` rows of each of `count` tensors, which is 1 or 2.
static bn_tensor *run_batch(bn_program *program, bn_tensor **data, size_t count, int64_t first,
                            int64_t batch) {
    bn_tensor *inputs[2] = {NULL, NULL}, *output;
    for (size_t i = 0; i < count; i++) {
        check(bn_slice(data[i], 0, first, first + batch, 1, &inputs[i]));
    }
    check(bn_program_run(program, inputs, count, &output, 1));
    for (size_t i = 0; i < count; i++) check(bn_tensor_free(inputs[i]));
    return output;
}

// Prints a line for each row: the digit, and then its ten scores.
static void print_scores(const bn_tensor *scores) {
    size_t size;
    check(bn_tensor_byte_size(scores, &size));
    float *all = malloc(size);
    if (!all) fail("out of memory");
    check(bn_tensor_to_bytes(scores, all, size));
    for (float *row = all; row < all + size / sizeof *all; row += CLASSES) {
        int best = 0;
        for (int i = 1; i < CLASSES; i++) {
            if (row[i] > row[best]) best = i;
        }
        printf("%d", best);
        for (int i = 0; i < CLASSES; i++) printf(" %.6f", row[i]);
        printf("\n");
    }
    free(all);
}

static void classify(const char *classifier_path, const char *images_path, int64_t batch) {
    int64_t count;
    char device[32] = "";
    bn_program *classifier = load(classifier_path, true);
    bn_tensor *images = read_data(images_path, &count);
    for (int64_t first = 0; first < count; first += batch) {
        bn_tensor *scores = run_batch(classifier, &images, 1, first, batch);
        print_scores(scores);
        check(bn_tensor_device(scores, device, sizeof device));
        check(bn_tensor_free(scores));
    }
    fprintf(stderr, "Classified %" PRId64 " digits on %s\n", count, device);
    check(bn_tensor_free(images));
    check(bn_program_free(classifier));
}

// Copies the weights that `classifier` has. Both programs name them as the model's state_dict does.
static void copy_weights(const bn_program *classifier, const bn_program *from, bn_program *to) {
    size_t count;
    check(bn_program_tensor_count(classifier, &count));
    for (size_t i = 0; i < count; i++) {
        bn_port port;
        bn_tensor *weight;
        check(bn_program_tensor(classifier, i, &port));
        // Each program numbers its own constants, so one such name may mean two things.
        if (strncmp(port.name, "tensor.", strlen("tensor.")) == 0) continue;
        check(bn_program_get_tensor(from, port.name, &weight));
        check(bn_program_set_tensor(to, port.name, weight));
        check(bn_tensor_free(weight));
    }
}

// Goes through the digits once, from the classifier's weights, and prints each step's loss.
static void tune(const char *classifier_path, const char *step_path, const char *images_path,
                 const char *labels_path, const char *output_path, int64_t batch) {
    int64_t count, label_count;
    bn_program *classifier = load(classifier_path, true);
    bn_program *step = load(step_path, false);
    bn_tensor *data[2];
    data[0] = read_data(images_path, &count);
    data[1] = read_data(labels_path, &label_count);
    if (count != label_count) {
        fail("there are %" PRId64 " images, and %" PRId64 " labels", count, label_count);
    }

    copy_weights(classifier, classifier, step);
    for (int64_t first = 0; first < count; first += batch) {
        float value;
        bn_tensor *loss = run_batch(step, data, 2, first, batch);
        check(bn_tensor_to_bytes(loss, &value, sizeof value));
        check(bn_tensor_free(loss));
        printf("%.6f\n", value);
    }
    copy_weights(classifier, step, classifier);
    check(bn_program_save(classifier, output_path));
    fprintf(stderr, "Tuned on %" PRId64 " digits, and wrote %s\n", count, output_path);

    check(bn_tensor_free(data[0]));
    check(bn_tensor_free(data[1]));
    check(bn_program_free(step));
    check(bn_program_free(classifier));
}

int main(int argc, char **argv) {
    if ((argc == 4 || argc == 5) && strcmp(argv[1], "classify") == 0) {
        classify(argv[2], argv[3], batch_size(argv[4]));
    } else if ((argc == 7 || argc == 8) && strcmp(argv[1], "tune") == 0) {
        tune(argv[2], argv[3], argv[4], argv[5], argv[6], batch_size(argv[7]));
    } else {
        fputs(USAGE, stderr);
        return 2;
    }
    check(bn_release_resources());
    if (fflush(stdout) != 0 || ferror(stdout)) fail("cannot write the results");
    return 0;
}
