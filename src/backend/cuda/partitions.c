// Green contexts. The device is cut into its smallest groups of SMs, and a partition is some of
// them.
#include "backend/cuda/cuda_backend.h"

enum { MOST_GROUPS = 128 };
// A searching SM reads about this many bytes a cycle (measured on an H100 and an H200).
enum { SM_BYTES_PER_CYCLE = 26 };

typedef struct groups {
    // The last one holds the SMs that make no whole group, and may be empty.
    CUdevResource each[MOST_GROUPS + 1];
    unsigned whole;
} groups;

static cgrt_error *split_device(const cg_cuda_backend *cuda, groups *split)
{
    CUdevResource all;
    CUdevResource left_over = {0};
    split->whole = MOST_GROUPS;
    CUresult status = cg_cu.cuDeviceGetDevResource(cuda->device, &all, CU_DEV_RESOURCE_TYPE_SM);
    if (status == CUDA_SUCCESS)
        status =
            cg_cu.cuDevSmResourceSplitByCount(split->each, &split->whole, &all, &left_over, 0, 1);
    if (status != CUDA_SUCCESS || !split->whole)
        return cg_error_native(CGRT_ERROR_UNSUPPORTED, CGRT_DOMAIN_CUDA, (int32_t)status,
                               "this driver has no green contexts for %s (CUDA error %d), so its "
                               "SMs cannot be partitioned",
                               cuda->base.device.name, (int)status);
    split->each[split->whole] = left_over;
    return NULL;
}

static cgrt_error *create(const cg_cuda_backend *cuda, CUdevResource *first, unsigned count,
                          cg_partition *partition)
{
    CUdevResourceDesc description = NULL;
    CUgreenCtx green = NULL;
    CG_TRY(CG_CUDA(cg_cu.cuDevResourceGenerateDesc(&description, first, count),
                   "describing a partition"));
    CG_TRY(CG_CUDA(
        cg_cu.cuGreenCtxCreate(&green, description, cuda->device, CU_GREEN_CTX_DEFAULT_STREAM),
        "making a green context"));
    *partition = (cg_partition){green, 0};
    for (unsigned i = 0; i < count; i++)
        partition->sm_count += first[i].sm.smCount;
    return NULL;
}

static cgrt_error *partitions_create(cg_backend *backend, cg_partition *partitions, unsigned count,
                                     bool from_end)
{
    const cg_cuda_backend *cuda = (cg_cuda_backend *)backend;
    groups split = {0};
    CG_TRY(split_device(cuda, &split));
    const uint64_t group_sms = split.each[0].sm.smCount;
    if (count > split.whole)
        return cg_invalid("%s has %u groups of %" PRIu64 " SMs, which is too few for %u partitions",
                          backend->device.name, split.whole, group_sms, count);
    unsigned shares[CGRT_MAX_PARTITIONS] = {0};
    unsigned taken = 0;
    unsigned largest = 0;
    unsigned rest = count;
    for (unsigned i = 0; i < count; i++) {
        shares[i] = (unsigned)cg_max((partitions[i].sm_count + group_sms / 2) / group_sms, 1);
        taken += shares[i];
        rest = partitions[i].sm_count ? rest : i;
    }
    // Asked for more than the whole groups hold, the largest gives way and takes the odd SMs
    // instead.
    bool overdrawn = taken > split.whole;
    for (; taken > split.whole; taken--, shares[largest]--)
        for (unsigned i = 0; i < count; i++)
            largest = shares[i] > shares[largest] ? i : largest;
    if (rest == count && overdrawn)
        rest = largest;

    unsigned next = from_end ? split.whole - taken : 0;
    for (unsigned i = 0; i < count; i++) {
        if (i == rest)
            continue;
        CG_TRY(create(cuda, split.each + next, shares[i], &partitions[i]));
        next += shares[i];
    }
    return rest < count ? create(cuda, split.each + next,
                                 split.whole - next + (split.each[split.whole].sm.smCount > 0),
                                 &partitions[rest])
                        : NULL;
}

static void partition_destroy(void *partition)
{
    cg_log_and_drop(CG_CUDA(cg_cu.cuGreenCtxDestroy(partition), "destroying a green context"));
}

// Each SM past that many draws power and mostly waits. A GeForce has little bandwidth for its SMs,
// and below a quarter of them it would be bound by arithmetic instead.
static uint64_t half_throughput_sms(cg_backend *backend)
{
    uint64_t memory_khz =
        (uint64_t)cg_cuda_attribute(backend, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
    uint64_t bus_bytes =
        (uint64_t)cg_cuda_attribute(backend, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
    uint64_t sm_khz = (uint64_t)cg_cuda_attribute(backend, CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
    // Memory moves data twice a cycle, so this is half its bandwidth.
    uint64_t sms = cg_div_ceil(memory_khz * bus_bytes, cg_max(sm_khz, 1) * SM_BYTES_PER_CYCLE);
    sms = cg_min(cg_max(sms, backend->device.sm_count / 4), backend->device.sm_count / 2);
    groups split = {0};
    if (cg_log_and_drop(split_device((cg_cuda_backend *)backend, &split)))
        return sms;
    // The nearest whole groups: one more for the sake of an SM or two costs much of the saving.
    uint64_t group = split.each[0].sm.smCount;
    return cg_round_down(sms + group / 2, group);
}

void cg_cuda_add_partition_ops(cg_backend_ops *ops)
{
    ops->partition.create = partitions_create;
    ops->partition.destroy = partition_destroy;
    ops->partition.half_throughput_sms = half_throughput_sms;
}
