// Posting, joining and leaving a job take no lock: threads that spin would all reach for it at
// once, and put each other to sleep. A worker takes the same share of each job first, so that its
// cache still holds the data when a call is repeated, and then helps with the others' shares.
#include "core/workers.h"

#include "core/error.h"
#include "core/system.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    // Jobs come in a row; waiting this long for the next is cheaper than sleeping.
    SPIN_NS = 200000,
    SPINS_PER_YIELD = 128,
    // With so many jobs at once the processors are all busy, so another runs on its caller alone.
    BOARDS = 64,
    MOST_SHARES = 64,
    CACHE_LINE = 64,
    // A board's state has these flags above the number of helpers.
    OPEN = 1 << 30,
    AWAITED = 1 << 29,
};

typedef struct __attribute__((aligned(CACHE_LINE))) share {
    _Atomic uint64_t next;
    uint64_t end;
} share;

typedef struct job {
    cg_work work;
    void *argument;
    unsigned share_count;
    share shares[MOST_SHARES];
} job;

// It outlives its jobs, so a worker may look at it at any time.
typedef struct board {
    atomic_uint state;
    // The job is for so many workers, in a ring from the first.
    atomic_uint first;
    atomic_uint wanted;
    job *job;
    char gap[CACHE_LINE];
} board;

typedef struct worker {
    cg_workers *all;
    pthread_t thread;
} worker;

struct cg_workers {
    board boards[BOARDS];
    // Workers watch this, and sleep on it.
    atomic_uint posts;
    _Atomic uint64_t boards_taken;
    char gap[CACHE_LINE];
    // A bit for each worker that may be asleep; see bit_of().
    atomic_uint sleepers;
    atomic_uint started;
    atomic_bool stopping;
    const atomic_bool *resting;
    unsigned width;
    pthread_mutex_t starting;
    worker each[];
};

static unsigned bit_of(unsigned worker_number)
{
    return 1U << worker_number % 32;
}

static void sleep_while_equal(atomic_uint *word, unsigned seen, unsigned bits)
{
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, seen, NULL, NULL, bits);
}

static void wake(atomic_uint *word, unsigned bits)
{
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

// Returns whether the word changed before the deadline.
static bool spin_while_equal(atomic_uint *word, unsigned seen, uint64_t deadline)
{
    for (; cg_monotonic_ns() < deadline; sched_yield()) {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (atomic_load(word) != seen)
                return true;
            cg_spin_pause();
        }
    }
    return false;
}

static void run_items(job *current, unsigned slot)
{
    for (unsigned turn = 0; turn < current->share_count; turn++) {
        share *own = &current->shares[(slot + turn) % current->share_count];
        for (uint64_t item; own->next < own->end && (item = own->next++) < own->end;)
            current->work(current->argument, item, slot);
    }
}

// 0 if the job is not for this worker.
static unsigned slot_at(const cg_workers *workers, const board *posted, unsigned number)
{
    const unsigned ring = workers->width - 1;
    const unsigned place = (number + ring - posted->first) % ring;
    return place < posted->wanted ? place + 1 : 0;
}

// Returns whether the board's latest job was for this worker.
static bool help(const cg_workers *workers, board *posted, unsigned number)
{
    if (!slot_at(workers, posted, number))
        return false;
    if (!(posted->state & OPEN))
        return true;
    // The board may have another job by now.
    const unsigned slot = posted->state++ & OPEN ? slot_at(workers, posted, number) : 0;
    if (slot)
        run_items(posted->job, slot);
    if (--posted->state == AWAITED)
        wake(&posted->state, FUTEX_BITSET_MATCH_ANY);
    return true;
}

static void *worker_main(void *argument)
{
    const worker *self = argument;
    cg_workers *workers = self->all;
    const unsigned number = (unsigned)(self - workers->each);
    bool wanted = true;
    uint64_t deadline = 0;
    for (unsigned seen = workers->posts; !workers->stopping; seen = workers->posts) {
        for (uint64_t taken = workers->boards_taken; taken; taken &= taken - 1)
            wanted |= help(workers, &workers->boards[__builtin_ctzll(taken)], number);
        if (wanted)
            deadline = *workers->resting ? 0 : cg_monotonic_ns() + SPIN_NS;
        wanted = !spin_while_equal(&workers->posts, seen, deadline);
        if (wanted) {
            workers->sleepers |= bit_of(number);
            sleep_while_equal(&workers->posts, seen, bit_of(number));
        }
    }
    return NULL;
}

cgrt_error *cg_workers_create(unsigned width, const atomic_bool *resting, cg_workers **workers)
{
    cg_workers *made = calloc(1, sizeof *made + width * sizeof(worker));
    if (!made)
        return cg_error_no_host_memory();
    pthread_mutex_init(&made->starting, NULL);
    made->width = width;
    made->resting = resting;
    *workers = made;
    return NULL;
}

cgrt_error *cg_workers_create_like(const cg_workers *model, unsigned width, cg_workers **workers)
{
    return cg_workers_create(width, model->resting, workers);
}

void cg_workers_destroy(cg_workers *workers)
{
    if (!workers)
        return;
    workers->stopping = true;
    workers->posts++;
    wake(&workers->posts, FUTEX_BITSET_MATCH_ANY);
    for (unsigned i = 0; i < workers->started; i++)
        pthread_join(workers->each[i].thread, NULL);
    pthread_mutex_destroy(&workers->starting);
    free(workers);
}

unsigned cg_workers_width(const cg_workers *workers)
{
    return workers->width;
}

static void start_threads(cg_workers *workers, unsigned count)
{
    pthread_mutex_lock(&workers->starting);
    for (; workers->started < count; workers->started++) {
        worker *next = &workers->each[workers->started];
        next->all = workers;
        if (cg_log_and_drop(cg_thread_start("cgrt-worker", worker_main, next, &next->thread)))
            break;
    }
    pthread_mutex_unlock(&workers->starting);
}

// BOARDS if none is free.
static unsigned take_board(cg_workers *workers)
{
    for (uint64_t taken = workers->boards_taken; ~taken;) {
        const unsigned number = (unsigned)__builtin_ctzll(~taken);
        if (atomic_compare_exchange_weak(&workers->boards_taken, &taken,
                                         taken | (uint64_t)1 << number))
            return number;
    }
    return BOARDS;
}

static void post(cg_workers *workers, unsigned board_number, job *current, unsigned wanted)
{
    board *posted = &workers->boards[board_number];
    const unsigned ring = workers->width - 1;
    // Jobs that run side by side ask different workers.
    const unsigned first = board_number * wanted % ring;
    posted->job = current;
    atomic_store_explicit(&posted->first, first, memory_order_relaxed);
    atomic_store_explicit(&posted->wanted, wanted, memory_order_relaxed);
    posted->state |= OPEN;
    workers->posts++;
    if (workers->started < cg_min(first + wanted, ring))
        start_threads(workers, (unsigned)cg_min(first + wanted, ring));
    unsigned bits = 0;
    for (unsigned number = first; number < first + wanted; number++)
        bits |= bit_of(number < ring ? number : number - ring);
    if (workers->sleepers & bits) {
        workers->sleepers &= ~bits;
        // A worker whose bit has just been cleared must not go on to sleep.
        workers->posts++;
        wake(&workers->posts, bits);
    }
}

static void retire(cg_workers *workers, unsigned board_number)
{
    board *posted = &workers->boards[board_number];
    unsigned state = atomic_fetch_and(&posted->state, ~(unsigned)OPEN) & ~(unsigned)OPEN;
    const uint64_t deadline = state ? cg_monotonic_ns() + SPIN_NS : 0;
    while (state && spin_while_equal(&posted->state, state, deadline))
        state = posted->state;
    if (state) {
        for (state = atomic_fetch_or(&posted->state, AWAITED) | AWAITED; state != AWAITED;
             state = posted->state)
            sleep_while_equal(&posted->state, state, FUTEX_BITSET_MATCH_ANY);
        posted->state &= ~(unsigned)AWAITED;
    }
    workers->boards_taken &= ~((uint64_t)1 << board_number);
}

void cg_workers_run(cg_workers *workers, uint64_t count, cg_work work, void *argument)
{
    const unsigned slots = (unsigned)cg_min(workers->width, count);
    const unsigned board_number = slots > 1 ? take_board(workers) : BOARDS;
    if (board_number == BOARDS) {
        for (uint64_t item = 0; item < count; item++)
            work(argument, item, 0);
        return;
    }
    job current;
    current.work = work;
    current.argument = argument;
    current.share_count = (unsigned)cg_min(slots, MOST_SHARES);
    for (unsigned i = 0; i < current.share_count; i++) {
        atomic_init(&current.shares[i].next, count * i / current.share_count);
        current.shares[i].end = count * (i + 1) / current.share_count;
    }
    post(workers, board_number, &current, slots - 1);
    run_items(&current, 0);
    retire(workers, board_number);
}
