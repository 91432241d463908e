// Rank fusion. A thread takes one query at a time, and sums its ids' shares in a hash table.
#include "index/cpu/best.h"
#include "index/cpu/kernels.h"

typedef struct tally {
    uint64_t id;
    double sum;
} tally;

typedef struct fusion {
    const cg_fuse_ranks *job;
    uint32_t bits;
    uint64_t threads;
    // For each thread: a table, and the best k with room to sort them.
    tally *tables;
    cg_hit *best;
} fusion;

static uint64_t lay_out(fusion *f, void *scratch)
{
    cg_arena arena = cg_arena_at(scratch, CG_CACHE_LINE);
    CG_TAKE(&arena, f->tables, f->threads << f->bits);
    CG_TAKE(&arena, f->best, f->threads * 2 * cg_best_room(f->job->k));
    return arena.used;
}

static fusion plan(const cg_cpu *cpu, const cg_fuse_ranks *job)
{
    fusion f = {.job = job, .threads = 1};
    // Half full at most.
    f.bits = cg_set_bits((uint64_t)job->list_count * job->depth) - 1;
    f.threads = cg_threads_for(cpu, job->query_count, lay_out(&f, NULL));
    return f;
}

static void fuse_query(const fusion *f, uint64_t query, uint64_t share)
{
    tally *table = f->tables + (share << f->bits);
    const cg_fuse_ranks *job = f->job;
    const uint64_t cells = (uint64_t)1 << f->bits;
    bool finite = true;
    for (uint64_t cell = 0; cell < cells; cell++)
        table[cell] = (tally){CG_NO_ID, 0};
    for (uint64_t list = 0; list < job->list_count; list++) {
        const uint64_t start = (list * job->query_count + query) * job->depth;
        const uint64_t *ids = job->lists.ids + start;
        finite &= job->skips_faulty_lists || !isnan(job->lists.scores[start]);
        for (uint32_t rank = 0; rank < job->depth && ids[rank] != CG_NO_ID; rank++) {
            uint64_t cell = cg_set_home(job->seed, f->bits, ids[rank]);
            while (table[cell].id != ids[rank] && table[cell].id != CG_NO_ID)
                cell = (cell + 1) & (cells - 1);
            table[cell].id = ids[rank];
            table[cell].sum += job->weights[list] / (job->rrf_k + (rank + 1));
        }
    }
    cg_best best = {f->best + share * 2 * cg_best_room(job->k), 0, job->k, cg_best_room(job->k)};
    for (uint64_t cell = 0; finite && cell < cells; cell++)
        if (table[cell].id != CG_NO_ID && (float)table[cell].sum >= job->least_key)
            cg_best_offer(&best, (cg_hit){table[cell].id, (float)table[cell].sum, 0});
    cg_best_write(&best, best.hits + best.room, &job->results, query, finite, false);
}

static void fuse_share(void *argument, uint64_t share, unsigned thread)
{
    (void)thread;
    const fusion *f = argument;
    for (uint64_t query = share; query < f->job->query_count; query += f->threads)
        fuse_query(f, query, share);
}

uint64_t cg_cpu_fuse_ranks_scratch(const cg_cpu *cpu, const cg_fuse_ranks *job)
{
    fusion f = plan(cpu, job);
    return lay_out(&f, NULL);
}

void cg_cpu_fuse_ranks(const cg_cpu *cpu, const cg_fuse_ranks *job)
{
    fusion f = plan(cpu, job);
    lay_out(&f, cpu->scratch);
    cg_workers_run(cpu->workers, f.threads, fuse_share, &f);
}
