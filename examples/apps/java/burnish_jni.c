// The native methods of burnish.Native. Each throws BurnishException where the C API fails.

#include <burnish.h>
#include <jni.h>
#include <stdlib.h>
#include <string.h>

#define METHOD(type, name) JNIEXPORT type JNICALL Java_burnish_Native_##name
#define TENSOR(handle) ((bn_tensor *)(intptr_t)(handle))
#define PROGRAM(handle) ((bn_program *)(intptr_t)(handle))
#define HANDLE(pointer) ((jlong)(intptr_t)(pointer))

// In the order of Native.INPUTS, OUTPUTS and TENSORS.
static const struct {
    bn_status (*count)(const bn_program *, size_t *);
    bn_status (*port)(const bn_program *, size_t, bn_port *);
} KINDS[] = {
    {bn_program_input_count, bn_program_input},
    {bn_program_output_count, bn_program_output},
    {bn_program_tensor_count, bn_program_tensor},
};

// A helper that gives NULL or false has left an exception pending.

static jbyteArray new_text(JNIEnv *env, const char *text) {
    jsize length = (jsize)strlen(text);
    jbyteArray array = (*env)->NewByteArray(env, length);
    if (array) (*env)->SetByteArrayRegion(env, array, 0, length, (const jbyte *)text);
    return array;
}

static jlongArray new_shape(JNIEnv *env, const int64_t *shape, size_t rank) {
    jlong sizes[BN_MAX_RANK];
    for (size_t axis = 0; axis < rank; axis++) sizes[axis] = shape[axis];
    jlongArray array = (*env)->NewLongArray(env, (jsize)rank);
    if (array) (*env)->SetLongArrayRegion(env, array, 0, (jsize)rank, sizes);
    return array;
}

static jobject new_object(JNIEnv *env, const char *name, const char *signature,
                          const jvalue *arguments) {
    jclass type = (*env)->FindClass(env, name);
    jmethodID constructor = type ? (*env)->GetMethodID(env, type, "<init>", signature) : NULL;
    return constructor ? (*env)->NewObjectA(env, type, constructor, arguments) : NULL;
}

static void throw_error(JNIEnv *env, bn_status status, const char *message) {
    jvalue arguments[] = {{.i = status}, {.l = new_text(env, message)}};
    if (!arguments[1].l) return;
    jobject error = new_object(env, "burnish/BurnishException", "(I[B)V", arguments);
    if (error) (*env)->Throw(env, error);
}

static bool check(JNIEnv *env, bn_status status) {
    if (status != BN_OK) throw_error(env, status, bn_last_error());
    return status == BN_OK;
}

// Zeroed room for `count` items, even if that is none.
static void *allocate(JNIEnv *env, size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) throw_error(env, BN_ERROR_OUT_OF_MEMORY, "out of memory");
    return memory;
}

// A null array gives null bytes.
static bool borrow(JNIEnv *env, jbyteArray array, char **bytes) {
    *bytes = array ? (char *)(*env)->GetByteArrayElements(env, array, NULL) : NULL;
    return *bytes || !array;
}

static void give_back(JNIEnv *env, jbyteArray array, char *bytes) {
    if (bytes) (*env)->ReleaseByteArrayElements(env, array, (jbyte *)bytes, JNI_ABORT);
}

static size_t length_of(JNIEnv *env, jarray array) {
    return (size_t)(*env)->GetArrayLength(env, array);
}

static jlong element(JNIEnv *env, jlongArray array, size_t index) {
    jlong value;
    (*env)->GetLongArrayRegion(env, array, (jsize)index, 1, &value);
    return value;
}

METHOD(jlong, tensorFromBytes)(JNIEnv *env, jclass self, jbyteArray data, jlongArray shape,
                               jint dtype) {
    size_t rank = length_of(env, shape), size = length_of(env, data);
    int64_t *sizes = allocate(env, rank, sizeof *sizes);
    char *bytes = NULL;
    bn_tensor *tensor = NULL;
    if (sizes && borrow(env, data, &bytes)) {
        for (size_t axis = 0; axis < rank; axis++) sizes[axis] = element(env, shape, axis);
        check(env, bn_tensor_from_bytes(bytes, size, sizes, rank, dtype, "cpu", &tensor));
    }
    give_back(env, data, bytes);
    free(sizes);
    return HANDLE(tensor);
}

METHOD(jbyteArray, tensorToBytes)(JNIEnv *env, jclass self, jlong tensor) {
    size_t size;
    if (!check(env, bn_tensor_byte_size(TENSOR(tensor), &size))) return NULL;
    if (size > INT32_MAX) {
        throw_error(env, BN_ERROR_BUFFER, "the tensor has more bytes than a Java array holds");
        return NULL;
    }
    char *bytes;
    jbyteArray array = (*env)->NewByteArray(env, (jsize)size);
    if (!array || !borrow(env, array, &bytes)) return NULL;
    bn_status status = bn_tensor_to_bytes(TENSOR(tensor), bytes, size);
    (*env)->ReleaseByteArrayElements(env, array, (jbyte *)bytes, 0);
    return check(env, status) ? array : NULL;
}

METHOD(jlongArray, tensorShape)(JNIEnv *env, jclass self, jlong tensor) {
    int64_t shape[BN_MAX_RANK];
    size_t rank;
    bool found = check(env, bn_tensor_rank(TENSOR(tensor), &rank)) &&
                 check(env, bn_tensor_shape(TENSOR(tensor), shape, BN_MAX_RANK));
    return found ? new_shape(env, shape, rank) : NULL;
}

METHOD(jint, tensorDtype)(JNIEnv *env, jclass self, jlong tensor) {
    bn_dtype dtype = 0;
    check(env, bn_tensor_dtype(TENSOR(tensor), &dtype));
    return dtype;
}

METHOD(jbyteArray, tensorDevice)(JNIEnv *env, jclass self, jlong tensor) {
    char name[32];
    bool found = check(env, bn_tensor_device(TENSOR(tensor), name, sizeof name));
    return found ? new_text(env, name) : NULL;
}

METHOD(void, tensorFree)(JNIEnv *env, jclass self, jlong tensor) {
    check(env, bn_tensor_free(TENSOR(tensor)));
}

METHOD(jlong, programLoad)(JNIEnv *env, jclass self, jbyteArray path, jbyteArray device) {
    char *path_text = NULL, *device_text = NULL;
    bn_program *program = NULL;
    if (borrow(env, path, &path_text) && borrow(env, device, &device_text)) {
        check(env, bn_program_load(path_text, device_text, &program));
    }
    give_back(env, path, path_text);
    give_back(env, device, device_text);
    return HANDLE(program);
}

METHOD(jlong, programFromBytes)(JNIEnv *env, jclass self, jbyteArray data, jbyteArray device) {
    char *bytes = NULL, *device_text = NULL;
    bn_program *program = NULL;
    if (borrow(env, data, &bytes) && borrow(env, device, &device_text)) {
        check(env, bn_program_from_bytes(bytes, length_of(env, data), device_text, &program));
    }
    give_back(env, data, bytes);
    give_back(env, device, device_text);
    return HANDLE(program);
}

METHOD(jint, programPortCount)(JNIEnv *env, jclass self, jlong program, jint kind) {
    size_t count = 0;
    check(env, KINDS[kind].count(PROGRAM(program), &count));
    return (jint)count;
}

METHOD(jobject, programPort)(JNIEnv *env, jclass self, jlong program, jint kind, jint index) {
    bn_port port;
    if (!check(env, KINDS[kind].port(PROGRAM(program), (size_t)index, &port))) return NULL;
    jbyteArray name = new_text(env, port.name);
    jlongArray shape = name ? new_shape(env, port.shape, port.rank) : NULL;
    jvalue arguments[] = {{.l = name}, {.i = port.dtype}, {.l = shape}};
    return shape ? new_object(env, "burnish/Port", "([BI[J)V", arguments) : NULL;
}

METHOD(void, programRun)(JNIEnv *env, jclass self, jlong program, jlongArray inputs,
                         jlongArray outputs) {
    size_t input_count = length_of(env, inputs), output_count = length_of(env, outputs);
    bn_tensor **given = allocate(env, input_count + output_count, sizeof *given);
    if (!given) return;
    bn_tensor **made = given + input_count;
    for (size_t i = 0; i < input_count; i++) given[i] = TENSOR(element(env, inputs, i));
    if (check(env, bn_program_run(PROGRAM(program), given, input_count, made, output_count))) {
        for (size_t i = 0; i < output_count; i++) {
            jlong handle = HANDLE(made[i]);
            (*env)->SetLongArrayRegion(env, outputs, (jsize)i, 1, &handle);
        }
    }
    free(given);
}

METHOD(jlong, programGetTensor)(JNIEnv *env, jclass self, jlong program, jbyteArray name) {
    char *text;
    bn_tensor *tensor = NULL;
    if (borrow(env, name, &text)) {
        check(env, bn_program_get_tensor(PROGRAM(program), text, &tensor));
    }
    give_back(env, name, text);
    return HANDLE(tensor);
}

METHOD(void, programSetTensor)(JNIEnv *env, jclass self, jlong program, jbyteArray name,
                               jlong tensor) {
    char *text;
    if (borrow(env, name, &text)) {
        check(env, bn_program_set_tensor(PROGRAM(program), text, TENSOR(tensor)));
    }
    give_back(env, name, text);
}

METHOD(void, programSave)(JNIEnv *env, jclass self, jlong program, jbyteArray path) {
    char *text;
    if (borrow(env, path, &text)) check(env, bn_program_save(PROGRAM(program), text));
    give_back(env, path, text);
}

METHOD(void, programFree)(JNIEnv *env, jclass self, jlong program) {
    check(env, bn_program_free(PROGRAM(program)));
}

METHOD(void, setNumThreads)(JNIEnv *env, jclass self, jint count) {
    check(env, bn_set_num_threads(count));
}

METHOD(void, releaseResources)(JNIEnv *env, jclass self) {
    check(env, bn_release_resources());
}
