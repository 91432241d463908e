// Watts and joules from NVML, which is only ever read. Its header is not in every toolkit, so the
// four functions are declared here.
#include "backend/cuda/cuda_backend.h"
#include "core/loader.h"

#include <stdio.h>

static struct {
    int (*start)(void);
    int (*find)(const char *uuid, void **device);
    int (*milliwatts)(void *device, unsigned *value);
    int (*millijoules)(void *device, unsigned long long *value);
} nvml;

static int start_status;

static void start(void)
{
    start_status = nvml.start();
}

cgrt_error *cg_nvml_read_energy(cg_backend *backend, double *watts, double *joules)
{
    static const cg_symbol symbols[] = {{"nvmlInit_v2", &nvml.start},
                                        {"nvmlDeviceGetHandleByUUID", &nvml.find},
                                        {"nvmlDeviceGetPowerUsage", &nvml.milliwatts},
                                        {"nvmlDeviceGetTotalEnergyConsumption", &nvml.millijoules},
                                        {NULL, NULL}};
    static cg_library library = {"NVML", "libnvidia-ml.so.1", NULL, CGRT_DOMAIN_NONE, symbols,
                                 false};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CG_TRY(cg_library_load(&library));
    pthread_once(&once, start);
    const uint8_t *id = backend->device.uuid;
    char uuid[48];
    snprintf(uuid, sizeof uuid,
             "GPU-%02x%02x%02x%02x-%02x%02x-%02x%02x-%02x%02x-%02x%02x%02x%02x%02x%02x", id[0],
             id[1], id[2], id[3], id[4], id[5], id[6], id[7], id[8], id[9], id[10], id[11], id[12],
             id[13], id[14], id[15]);
    void *device = NULL;
    unsigned milliwatts = 0;
    unsigned long long millijoules = 0;
    if (start_status || nvml.find(uuid, &device) || nvml.milliwatts(device, &milliwatts) ||
        nvml.millijoules(device, &millijoules))
        return cg_error(CGRT_ERROR_UNSUPPORTED, "NVML does not report the power of %s",
                        backend->device.name);
    *watts = milliwatts / 1e3;
    *joules = (double)millijoules / 1e3;
    return NULL;
}
