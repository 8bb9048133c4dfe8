// Lavapipe as an integrated GPU, whose memory CubeCL writes to directly when the queue is idle.
// A test says when that is, so nothing depends on how long a kernel takes. It can also have the
// device lost.
//
//     cc -shared -fPIC integrated.c -o integrated.so -DLAVAPIPE='"libvulkan_lvp.so"'
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>
#define VK_NO_PROTOTYPES
#include <vulkan/vulkan.h>

// While `busy` is set, work seems to end only when the host waits for it. Otherwise, it has all
// ended whenever the host asks.
atomic_int busy;
// From the next submission on, nothing runs. With `AT_ONCE`, that submission is refused. With
// `LATE`, the loss shows only when the host waits, as when the system ends work that takes too long.
enum { AT_ONCE = 1, LATE = 2 };
atomic_int lose;
static atomic_int is_stuck, is_lost;
// The latest submission that the host knows to have ended. wgpu has one timeline for its queue.
static _Atomic uint64_t known;

static struct {
    PFN_vkGetPhysicalDeviceProperties vkGetPhysicalDeviceProperties;
    PFN_vkGetPhysicalDeviceProperties2 vkGetPhysicalDeviceProperties2;
    PFN_vkGetDeviceProcAddr vkGetDeviceProcAddr;
    PFN_vkGetSemaphoreCounterValue vkGetSemaphoreCounterValue;
    PFN_vkWaitSemaphores vkWaitSemaphores;
    PFN_vkQueueSubmit vkQueueSubmit;
} real;

static void learn(uint64_t ended) {
    uint64_t before = known;
    while (before < ended && !atomic_compare_exchange_weak(&known, &before, ended)) {}
}

static void vkGetPhysicalDeviceProperties(VkPhysicalDevice gpu, VkPhysicalDeviceProperties *out) {
    real.vkGetPhysicalDeviceProperties(gpu, out);
    out->deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

static void vkGetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
    real.vkGetPhysicalDeviceProperties2(gpu, out);
    out->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

static VkResult vkGetSemaphoreCounterValue(VkDevice device, VkSemaphore timeline, uint64_t *out) {
    if (is_lost) return VK_ERROR_DEVICE_LOST;
    ((PFN_vkDeviceWaitIdle)real.vkGetDeviceProcAddr(device, "vkDeviceWaitIdle"))(device);
    VkResult result = real.vkGetSemaphoreCounterValue(device, timeline, out);
    if (!busy) learn(*out);
    *out = known;
    return result;
}

static VkResult vkWaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *wait, uint64_t limit) {
    if ((is_lost |= is_stuck)) return VK_ERROR_DEVICE_LOST;
    VkResult result = real.vkWaitSemaphores(device, wait, limit);
    if (result == VK_SUCCESS) learn(wait->pValues[0]);
    return result;
}

static VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *all, VkFence end) {
    if (!lose) return real.vkQueueSubmit(queue, count, all, end);
    is_stuck = 1;
    is_lost |= lose == AT_ONCE;
    return is_lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
}

static PFN_vkVoidFunction replace(const char *name, PFN_vkVoidFunction found);

static PFN_vkVoidFunction vkGetDeviceProcAddr(VkDevice device, const char *name) {
    return replace(name, real.vkGetDeviceProcAddr(device, name));
}

static PFN_vkVoidFunction replace(const char *name, PFN_vkVoidFunction found) {
#define REPLACE(function)                                                        \
    if (found && (!strcmp(name, #function) || !strcmp(name, #function "KHR"))) { \
        real.function = (PFN_##function)found;                                   \
        return (PFN_vkVoidFunction)function;                                     \
    }
    REPLACE(vkGetPhysicalDeviceProperties)
    REPLACE(vkGetPhysicalDeviceProperties2)
    REPLACE(vkGetDeviceProcAddr)
    REPLACE(vkGetSemaphoreCounterValue)
    REPLACE(vkWaitSemaphores)
    REPLACE(vkQueueSubmit)
    return found;
}

// The three functions that the loader looks up in a driver.

static void *lavapipe(const char *name) { return dlsym(dlopen(LAVAPIPE, RTLD_NOW), name); }

VkResult vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    // From version 7 on, the loader would get the other two from lavapipe itself.
    *version = *version < 6 ? *version : 6;
    return ((VkResult(*)(uint32_t *))lavapipe(__func__))(version);
}

PFN_vkVoidFunction vk_icdGetInstanceProcAddr(VkInstance instance, const char *name) {
    return replace(name, ((PFN_vkGetInstanceProcAddr)lavapipe(__func__))(instance, name));
}

PFN_vkVoidFunction vk_icdGetPhysicalDeviceProcAddr(VkInstance instance, const char *name) {
    return replace(name, ((PFN_vkGetInstanceProcAddr)lavapipe(__func__))(instance, name));
}
