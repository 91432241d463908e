/* Writing an index in transactions, and reading back what it holds. */
#ifndef CGRT_INDEX_ROWS_H
#define CGRT_INDEX_ROWS_H

#include <cgrt/index_schema.h>

CGRT_BEGIN_DECLS

/** The fp32 vectors of a write, for one space. */
typedef struct cgrt_space_rows {
    uint64_t struct_size;
    /** NULL names the only space, or else the unnamed one. */
    const char *space;
    /** One vector for each id, or all their tokens end to end, in any kind of memory. */
    const void *values;
    /** Values from one vector to the next; CGRT_AUTO, the default, for no padding. */
    uint64_t ld;
    /**
     * For a token space, count + 1 rising numbers in host memory: row i has the vectors from
     * token_offsets[i] up to token_offsets[i + 1]. Likewise for a sparse space. Otherwise NULL.
     */
    const uint64_t *token_offsets;
    /**
     * For an optional space: NULL, or whether each row has a vector, in host memory. A row that has
     * none loses any that it had. It still has a place in `values`, which may hold anything. If no
     * row has one, `values` may be NULL.
     */
    const bool *present;
    /**
     * For a sparse space, the term of each weight in `values`, in any order within a row. Both are
     * in host memory, and `token_offsets` divides them into rows. Otherwise NULL.
     */
    const uint32_t *terms;
} cgrt_space_rows;

/** Fills in the defaults; `size` is sizeof *rows. */
CGRT_API void cgrt_space_rows_init(cgrt_space_rows *rows, uint64_t size);

/** The values of a write, for one attribute. */
typedef struct cgrt_attribute_values {
    uint64_t struct_size;
    /** Its name in the schema. */
    const char *attribute;
    /** One for each id, of the attribute's own type, in host memory. */
    const uint64_t *values;
} cgrt_attribute_values;

/** Fills in the defaults; `size` is sizeof *values. */
CGRT_API void cgrt_attribute_values_init(cgrt_attribute_values *values, uint64_t size);

typedef uint32_t cgrt_write_mode;
/** Every id is new. Each dense space that is not optional must be given; the rest is empty or 0. */
#define CGRT_WRITE_ADD 0
/** Every id is present. What is left out keeps its value, so attributes can be set alone. */
#define CGRT_WRITE_REPLACE 1
/** Adds the ids that are new, and replaces the others. */
#define CGRT_WRITE_UPSERT 2
#define CGRT_WRITE_REMOVE 3
/** Changes no row, but does what cgrt_index_optimize() does. It takes only `progress`. */
#define CGRT_WRITE_OPTIMIZE 4
/** Changes no row, but gives the index the spaces and attributes of `additions`. */
#define CGRT_WRITE_GROW 5

/**
 * A replacement or a removal skips ids that are not in the index, instead of failing. Such a
 * removal may also list an id twice.
 */
#define CGRT_WRITE_IGNORE_MISSING 1
/** The write also sets the index's mark, even if it has no ids. */
#define CGRT_WRITE_SET_MARK 2
/** `progress` is asked only until the write has its turn, and so never right before the commit. */
#define CGRT_WRITE_ASK_ONLY_WHILE_WAITING 8

/**
 * Called once, on the calling thread, when a write has been checked and is about to commit. No
 * other write comes between, so a log that is written here has the order of the commits.
 *
 * `mark` holds the mark that the write will leave, and the hook may change it. Returning false
 * stops the write, with CGRT_ERROR_CANCELLED. It may read the index, but not write it.
 */
typedef bool (*cgrt_commit_hook)(uint64_t *mark, void *user_data);

struct cgrt_query_desc;

typedef struct cgrt_write_desc {
    uint64_t struct_size;
    /** The number of ids. */
    uint64_t count;
    /** Distinct, not UINT64_MAX, and in host memory. */
    const uint64_t *ids;
    /** The spaces that get vectors, each once and in any order. A removal has none. */
    const cgrt_space_rows *spaces;
    uint64_t space_count;
    /** Likewise the attributes that get values. */
    const cgrt_attribute_values *attributes;
    uint64_t attribute_count;
    /** For CGRT_WRITE_SET_MARK: the caller's own number, which is saved with the rows. */
    uint64_t mark;
    /** CGRT_WRITE_ADD by default. */
    cgrt_write_mode mode;
    /** Any of CGRT_WRITE_IGNORE_MISSING, _SET_MARK and _ASK_ONLY_WHILE_WAITING. */
    uint32_t flags;
    /**
     * NULL, or asked between slices of the work, and while the write waits for its turn. `total`
     * counts the vectors given, or else the rows. Only the last call, right before the commit, has
     * `done` equal to it. It may read the index, but not write it.
     */
    cgrt_progress_hook progress;
    /** For both hooks. */
    void *user_data;
    /** NULL, or gets the place in `ids` of the row that made the write fail, or else UINT64_MAX. */
    uint64_t *refused_row;
    /** NULL, or what to write in place of `ids`, `spaces` and `attributes`: see cgrt_index_merge().
     */
    cgrt_index *source;
    /** NULL, or called after the last call of `progress`. */
    cgrt_commit_hook before_commit;
    /**
     * For CGRT_WRITE_GROW: attributes, and spaces that are named and that a row may lack. Either
     * count may be 0. The rows that are there get the value 0, and no vectors.
     */
    const cgrt_index_schema *additions;
    /**
     * For CGRT_WRITE_REMOVE: NULL, or the rows to remove in place of `ids`. They are those that
     * cgrt_index_select() would list, and no other write comes between finding and removing them.
     */
    const struct cgrt_query_desc *filter;
} cgrt_write_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_write_desc_init(cgrt_write_desc *desc, uint64_t size);

/**
 * Makes one write, after the work on `stream`, and returns when it is done.
 *
 * Searches and saves go on beside it, and see all of it or none. If it fails, nothing has changed.
 * `changed`, which may be NULL, gets the number of ids that were not skipped. An id that must be
 * present and is not gives CGRT_ERROR_INVALID_ARGUMENT, with ENOENT as its native code. So does,
 * with no native code, an id that must be new and is not, or a vector with a NaN or an infinity.
 * The arrays are not used after the call. Thread-safe; writers take turns, in order of arrival.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_write(cgrt_index *index, cgrt_stream *stream,
                                                    const cgrt_write_desc *desc, uint64_t *changed);

/**
 * Writes every row of `source` into `index`, as one write with CGRT_WRITE_ADD or _UPSERT. It is
 * short for cgrt_index_write() with a `source`.
 *
 * The two have one context, and `index` has each space and attribute of `source`, with the same
 * dimension, metric or type. It may also have attributes, and spaces that a row may lack, that
 * `source` does not: those count as left out. `source` is unchanged, and so is the mark of `index`.
 * It fails as cgrt_index_write() does. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_merge(cgrt_index *index, cgrt_stream *stream,
                                                    cgrt_index *source, cgrt_write_mode mode);

/**
 * Compacts the index and recodes every space, whether or not that is due. Searches and writes go on
 * beside it, and no result changes. It fails with CGRT_ERROR_OUT_OF_MEMORY if a second set of one
 * space's codes does not fit. It is short for cgrt_index_write() with CGRT_WRITE_OPTIMIZE.
 * Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_optimize(cgrt_index *index, cgrt_stream *stream);

/** Gives the mark that a write last set, or 0. Thread-safe. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_mark(cgrt_index *index, uint64_t *mark);

/**
 * Lists the ids at one moment, in rising order.
 *
 * `count` gets how many there are. `ids`, in host memory, is filled only if they all fit its
 * `capacity`, so a caller whose `count` is larger calls again. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_list_ids(cgrt_index *index, cgrt_stream *stream,
                                                       uint64_t capacity, uint64_t *ids,
                                                       uint64_t *count);

/**
 * Copies the vectors of `count` ids in one dense space, as fp32, to `vectors` in any kind of
 * memory, `ld` values apart or CGRT_AUTO. `space` may be NULL if there is only one. `ids` is in
 * host memory, and may repeat an id; a missing one fails as in cgrt_index_write(). A row that has
 * no vector in an optional space gets NaNs, which no stored vector holds. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_vectors(cgrt_index *index, cgrt_stream *stream,
                                                          const char *space, uint64_t count,
                                                          const uint64_t *ids, void *vectors,
                                                          uint64_t ld);

/**
 * The same for a token space. `token_offsets`, in host memory, gets count + 1 numbers as in
 * cgrt_space_rows. The unpadded `tokens` are filled only if they all fit `capacity` vectors.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_tokens(cgrt_index *index, cgrt_stream *stream,
                                                         const char *space, uint64_t count,
                                                         const uint64_t *ids, uint64_t capacity,
                                                         void *tokens, uint64_t *token_offsets);

/**
 * The same for a sparse space, into host memory. Each row's terms rise. `terms` and `weights` are
 * filled only if they all fit `capacity`.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_terms(cgrt_index *index, cgrt_stream *stream,
                                                        const char *space, uint64_t count,
                                                        const uint64_t *ids, uint64_t capacity,
                                                        uint32_t *terms, float *weights,
                                                        uint64_t *offsets);

/** The same for an attribute, as values of its own type, into host memory. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_attribute(cgrt_index *index, cgrt_stream *stream,
                                                            const char *attribute, uint64_t count,
                                                            const uint64_t *ids, uint64_t *values);

/** What an index holds. */
typedef struct cgrt_index_usage {
    uint64_t struct_size;
    uint64_t device_bytes;
    uint64_t host_bytes;
    /** Addresses that are reserved for it, with or without memory behind them. */
    uint64_t address_bytes;
    /**
     * These have a bit for each space, in the schema's order. A large space may learn axes or
     * centres from its rows. They make its searches faster, and never change a result.
     */
    uint64_t spaces_with_axes;
    uint64_t spaces_with_centres;
    /** Those that have yet to learn them, or to find that they need none. That takes no call. */
    uint64_t spaces_in_training;
} cgrt_index_usage;

/** Fills in the defaults; `size` is sizeof *usage. */
CGRT_API void cgrt_index_usage_init(cgrt_index_usage *usage, uint64_t size);

/**
 * Tells what the index holds now, with what searches, saves and snapshots keep alive. Never waits
 * for a write or a save. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_usage(cgrt_index *index, cgrt_index_usage *usage);

CGRT_END_DECLS

#endif
