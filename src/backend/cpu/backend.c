#include "backend/cpu/cpu.h"
#include "core/settings.h"
#include "core/system.h"

#include <stdio.h>
#include <stdlib.h>

enum { ISA_AUTO, ISA_AVX512, ISA_AVX_VNNI, ISA_AVX2, ISA_GENERIC };

#ifdef __x86_64__
#include <cpuid.h>

// Not every compiler's __builtin_cpu_supports() knows it.
static bool has_avx_vnni(void)
{
    unsigned features = 0;
    unsigned others[3];
    return __get_cpuid_count(7, 1, &features, &others[0], &others[1], &others[2]) &&
           (features & bit_AVXVNNI);
}
#endif

static const cg_simd *simd_if_supported(uint32_t isa)
{
#ifdef __x86_64__
    if (isa == ISA_AVX512 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return &cg_simd_avx512;
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (isa == ISA_AVX_VNNI && has_avx2 && has_avx_vnni())
        return &cg_simd_avx_vnni;
    if (isa == ISA_AVX2 && has_avx2)
        return &cg_simd_avx2;
#endif
    return isa == ISA_GENERIC ? &cg_simd_generic : NULL;
}

static cgrt_error *choose_simd(const cg_simd **simd)
{
    static const char *const names[] = {"auto", "avx512", "avx-vnni", "avx2", "generic", NULL};
    uint32_t isa = ISA_AUTO;
    CG_TRY(cg_setting_choice("CGRT_CPU_ISA", names, &isa));
    *simd = simd_if_supported(isa);
    if (!*simd && isa != ISA_AUTO)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "CGRT_CPU_ISA is %s, which this processor does not have", names[isa]);
    while (!*simd)
        *simd = simd_if_supported(++isa);
    return NULL;
}

static void close_backend(cg_backend *backend)
{
    cg_cpu_backend *cpu = (cg_cpu_backend *)backend;
    cg_cpu_drain(cpu);
    cg_runner_destroy(cpu->default_runner);
    pthread_cond_destroy(&cpu->drained);
    pthread_mutex_destroy(&cpu->lock);
    free(cpu);
}

static cgrt_error *enter(cg_backend *backend, const char *name, cg_thread_state *saved)
{
    (void)backend;
    (void)name;
    (void)saved;
    return NULL;
}

static void leave(cg_backend *backend, const cg_thread_state *saved)
{
    (void)backend;
    (void)saved;
}

static cgrt_error *check(cg_backend *backend, bool wait)
{
    if (wait)
        cg_cpu_drain((cg_cpu_backend *)backend);
    return NULL;
}

// A partition has worker threads of its own, in place of a share of the context's.
static cgrt_error *partitions_create(cg_backend *backend, cg_partition *partitions, unsigned count,
                                     bool from_end)
{
    (void)from_end;
    uint64_t left = backend->device.sm_count;
    for (unsigned i = 0; i < count; i++)
        left -= cg_min(partitions[i].sm_count, left);
    for (cg_partition *each = partitions; each < partitions + count; each++) {
        cg_workers *workers = NULL;
        each->sm_count = each->sm_count ? each->sm_count : cg_max(left, 1);
        CG_TRY(cg_workers_create_like(((cg_cpu_backend *)backend)->kernels.workers,
                                      (unsigned)each->sm_count, &workers));
        each->native = workers;
    }
    return NULL;
}

static void partition_destroy(void *partition)
{
    cg_workers_destroy(partition);
}

cgrt_error *cg_cpu_open(cg_workers *workers, cg_backend **backend)
{
    const cg_simd *simd = NULL;
    CG_TRY(choose_simd(&simd));
    cg_cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return cg_error_no_host_memory();
    cgrt_error *error = cg_runner_create(0, &cpu->default_runner);
    if (error) {
        free(cpu);
        return error;
    }
    pthread_mutex_init(&cpu->lock, NULL);
    pthread_cond_init(&cpu->drained, NULL);
    cpu->kernels = (cg_cpu){simd, workers, NULL};
    cpu->ops = (cg_backend_ops){.close = close_backend,
                                .enter = enter,
                                .leave = leave,
                                .check = check,
                                .partition.create = partitions_create,
                                .partition.destroy = partition_destroy};
    cg_cpu_add_queue_ops(&cpu->ops);
    cg_cpu_add_event_ops(&cpu->ops);
    cg_cpu_add_graph_ops(&cpu->ops);
    cg_cpu_add_memory_ops(&cpu->ops);
    cg_cpu_add_kernel_ops(&cpu->ops);
    cpu->base =
        (cg_backend){.ops = &cpu->ops, .device_pages = &cg_host_pages, .shares_host_memory = true};
    cpu->base.device = (cgrt_device_info){.total_memory = cg_host_memory_bytes(),
                                          .sm_count = cg_workers_width(workers),
                                          .ordinal = -1};
    snprintf(cpu->base.device.name, sizeof cpu->base.device.name, "CPU (%s)", simd->name);
    *backend = &cpu->base;
    return NULL;
}
