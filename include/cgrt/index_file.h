/* Saving and loading an index through files, memory or callbacks. */
#ifndef CGRT_INDEX_FILE_H
#define CGRT_INDEX_FILE_H

#include <cgrt/index_schema.h>
#include <cgrt/ring.h>

CGRT_BEGIN_DECLS

/** Takes all `count` bytes. Returns 0, or an errno value that fails the save. */
typedef int32_t (*cgrt_write_callback)(const void *bytes, uint64_t count, void *user_data);

/** Gives up to `capacity` bytes, and a `count` of 0 at the end. Returns 0 or an errno value. */
typedef int32_t (*cgrt_read_callback)(void *bytes, uint64_t capacity, uint64_t *count,
                                      void *user_data);

/** The save replaces the file even if that loses something which the index does not hold. */
#define CGRT_SAVE_OVERWRITE 1
/**
 * The save appends what has changed since the index was loaded from `path` or saved to it, and
 * syncs. It writes the whole index to any other file, and when the changes outweigh the rest. Rows
 * that were removed or replaced stay in the file, unread, until a whole save.
 */
#define CGRT_SAVE_CHANGES 2

/** Callbacks run on the calling thread, and may use the index. */
typedef struct cgrt_save_desc {
    uint64_t struct_size;
    /** Set one of `path`, `write` and `memory`. A file is replaced atomically. */
    const char *path;
    cgrt_write_callback write;
    /** Host memory of `capacity` bytes. If the file does not fit, the save fails. */
    void *memory;
    uint64_t capacity;
    /** NULL, or told how many rows are saved, and again and again while the save waits its turn. */
    cgrt_progress_hook progress;
    /** For both callbacks. */
    void *user_data;
    /** 0, CGRT_SAVE_OVERWRITE or CGRT_SAVE_CHANGES. */
    uint64_t flags;
} cgrt_save_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_save_desc_init(cgrt_save_desc *desc, uint64_t size);

/**
 * Saves the index as it is when the call begins, while searches and writes go on.
 *
 * `bytes`, which may be NULL, gets the file's size. With no destination, the call only measures,
 * and so is refused without `bytes`. Too small a `capacity` gives CGRT_ERROR_INVALID_ARGUMENT, and
 * `bytes` still gets the size. A file or a callback that fails gives CGRT_ERROR_IO, with the errno
 * value as its native code.
 *
 * Without CGRT_SAVE_OVERWRITE, a file that the index was loaded from or saved to is kept if
 * - another writer has changed it since: CGRT_ERROR_CONFLICT;
 * - it has an optional section that the index could not load: CGRT_ERROR_UNSUPPORTED;
 * - the index is only a part of it: CGRT_ERROR_INVALID_ARGUMENT.
 *
 * Thread-safe. When threads save one index to one file, the latest state stays there.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_save_to(cgrt_index *index, cgrt_stream *stream,
                                                      const cgrt_save_desc *desc, uint64_t *bytes);

/** For a load: each space goes where it was when the index was saved. */
#define CGRT_PLACEMENT_SAVED 0xFFFFFFFF

typedef struct cgrt_load_desc {
    uint64_t struct_size;
    /** Set one of `path`, `read` and `memory`, which is `bytes` of host memory. */
    const char *path;
    cgrt_read_callback read;
    const void *memory;
    uint64_t bytes;
    /** As in cgrt_index_load_part(); part 0 of 1 by default. */
    uint64_t part;
    uint64_t parts;
    /** NULL, or told how many rows are loaded. */
    cgrt_progress_hook progress;
    /** For both callbacks. */
    void *user_data;
    /** Where the spaces keep their rows, but for those in `placed_spaces`; _SAVED by default. */
    cgrt_placement placement;
    /** None are defined: 0. */
    uint32_t flags;
    /** If not NULL, gets the ways that the vectors travelled, such as CGRT_ROUTE_CUFILE. */
    cgrt_route *route;
    /** The names of `placement_count` spaces, each once, and where each keeps its rows. */
    const char *const *placed_spaces;
    const cgrt_placement *placements;
    uint64_t placement_count;
} cgrt_load_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_load_desc_init(cgrt_load_desc *desc, uint64_t size);

/**
 * Opens a saved index of any version on the stream's context. The caller destroys it.
 *
 * `residue` is as in cgrt_index_load_part(), and may be NULL. Damage gives CGRT_ERROR_IO, and a
 * later version CGRT_ERROR_UNSUPPORTED. A save of changes that never finished is left out.
 * Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_load_from(cgrt_stream *stream,
                                                        const cgrt_load_desc *desc,
                                                        uint32_t *residue, cgrt_index **index);

CGRT_END_DECLS

#endif
