// Stands in for libcuda and NVML, with one GPU. As with the real driver, a fork cannot use what its parent started.
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3 };

static pid_t started_by;

int cuInit(unsigned flags) {
    if (!started_by) started_by = getpid();
    return started_by == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return started_by == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int nvmlInit(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(int *count) {
    *count = 1;
    return SUCCESS;
}
