#include "index/file/known_files.h"

#include "index/file/sections.h"
#include "index/index.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// So that an index which saves under ever new names does not grow for ever.
enum { MOST_SAVED_FILES = 1024 };

// A file is known by where it is, since every save gives it a new inode.
typedef struct known_file {
    struct known_file *older;
    cg_file_state state;
    bool is_source;
    // Each of the three outlasts something else: a move of the folder, a new folder under the old
    // name, and a link that now leads elsewhere. A path that cannot be found out is "".
    cg_folder_id folder;
    const char *name;
    const char *resolved_path;
    const char *given_path;
    char text[];
} known_file;

struct cg_known_files {
    // Held over a rename and its record, so that no thread takes another's save for a stranger's.
    pthread_mutex_t lock;
    known_file *newest;
};

static cgrt_error *files_of(cgrt_index *index, cg_known_files **files)
{
    if ((*files = index->live->known_files))
        return NULL;
    cg_known_files *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    pthread_mutex_init(&made->lock, NULL);
    if (atomic_compare_exchange_strong(&index->live->known_files, files, made))
        *files = made;
    else
        cg_known_files_free(made);
    return NULL;
}

void cg_known_files_free(cg_known_files *files)
{
    if (!files)
        return;
    for (known_file *each = files->newest, *older = NULL; each; each = older) {
        older = each->older;
        free(each);
    }
    pthread_mutex_destroy(&files->lock);
    free(files);
}

static cgrt_error *describe(const cg_file_place *place, known_file **file)
{
    const char *name = cg_file_place_name(place);
    known_file *made = calloc(1, sizeof *made + strlen(name) + strlen(place->resolved_path) +
                                     strlen(place->absolute_path) + 3);
    if (!made)
        return cg_error_no_host_memory();
    char *resolved_path = stpcpy(made->text, name) + 1;
    char *given_path = stpcpy(resolved_path, place->resolved_path) + 1;
    stpcpy(given_path, place->absolute_path);
    made->folder = place->folder_id;
    made->name = made->text;
    made->resolved_path = resolved_path;
    made->given_path = given_path;
    *file = made;
    return NULL;
}

static bool is_same_path(const char *one, const char *other)
{
    return *one && strcmp(one, other) == 0;
}

static bool is_at(const known_file *file, const cg_file_place *place)
{
    return is_same_path(file->resolved_path, place->resolved_path) ||
           (cg_is_same_folder(&file->folder, &place->folder_id) &&
            strcmp(file->name, cg_file_place_name(place)) == 0);
}

static const known_file *find(const cg_known_files *files, const cg_file_place *place)
{
    const known_file *by_given_path = NULL;
    for (const known_file *each = files->newest; each; each = each->older) {
        if (is_at(each, place))
            return each;
        if (!by_given_path && is_same_path(each->given_path, place->absolute_path))
            by_given_path = each;
    }
    return by_given_path;
}

static void remember(cg_known_files *files, known_file *file, const cg_file_place *place)
{
    file->older = files->newest;
    files->newest = file;
    unsigned kept = 1;
    for (known_file **link = &file->older, *each = NULL; (each = *link);) {
        bool is_repeat = is_at(each, place) && strcmp(each->given_path, file->given_path) == 0;
        // Under another name, it is still the file that was just written.
        if (is_at(each, place))
            each->state = file->state;
        file->is_source |= is_repeat && each->is_source;
        if (is_repeat || (!each->is_source && ++kept > MOST_SAVED_FILES)) {
            *link = each->older;
            free(each);
        } else {
            link = &each->older;
        }
    }
}

cgrt_error *cg_known_files_add_source(cgrt_index *index, const cg_file_place *place,
                                      const cg_file_state *state)
{
    cg_known_files *files = NULL;
    known_file *file = NULL;
    CG_TRY(files_of(index, &files));
    CG_TRY(describe(place, &file));
    file->state = *state;
    file->is_source = true;
    remember(files, file, place);
    return NULL;
}

static cgrt_error *refuse(cgrt_error_code code, const cg_file_place *place, const char *cause)
{
    return cg_error(code, "%s is kept, because %s; or save elsewhere, or choose to overwrite it",
                    place->path, cause);
}

// Sets `is_outdated` if another thread has saved a later state of the index there.
static cgrt_error *judge(const cg_replacement *save, const known_file *known, bool *is_outdated)
{
    const cg_file_place *place = cg_file_place_of(save->file);
    if (!known ||
        (save->overwrites && (save->index->frozen || known->state.version <= save->version)))
        return NULL;
    int descriptor =
        openat(place->folder, cg_file_place_name(place), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    // Where there is no file, there is nothing to lose.
    if (descriptor < 0)
        return errno == ENOENT ? NULL : cg_error_errno(errno, "%s", place->path);
    uint64_t fingerprint = 0;
    cgrt_error *error = cg_file_fingerprint(descriptor, place->path, &fingerprint);
    close(descriptor);
    CG_TRY(error);
    if (fingerprint != known->state.fingerprint)
        return save->overwrites ? NULL
                                : refuse(CGRT_ERROR_CONFLICT, place,
                                         "another writer has changed it since this index was "
                                         "loaded from it or saved to it; load it again");
    if (known->state.has_other_parts)
        return refuse(CGRT_ERROR_INVALID_ARGUMENT, place,
                      "this index holds only a part of its rows; load it whole");
    if (known->state.has_unknown_section)
        return refuse(CGRT_ERROR_UNSUPPORTED, place,
                      "it has an optional section that would be lost; upgrade the library");
    *is_outdated = known->state.version > save->version;
    if (*is_outdated && save->index->frozen)
        return refuse(CGRT_ERROR_CONFLICT, place,
                      "it holds a later state than this snapshot; save the index itself");
    return NULL;
}

cgrt_error *cg_replacement_check(cg_replacement *save)
{
    const cg_file_place *place = cg_file_place_of(save->file);
    cg_known_files *files = NULL;
    if (place->folder < 0)
        return NULL;
    CG_TRY(files_of(save->index, &files));
    bool is_outdated = false;
    pthread_mutex_lock(&files->lock);
    const known_file *known = find(files, place);
    save->turn.needs_lock = known && !save->overwrites;
    cgrt_error *error = judge(save, known, &is_outdated);
    pthread_mutex_unlock(&files->lock);
    return error;
}

// Consumes `file`.
static cgrt_error *replace_in_turn(const cg_replacement *save, known_file *file)
{
    const cg_file_place *place = cg_file_place_of(save->file);
    cg_known_files *files = save->index->live->known_files;
    bool is_outdated = false;
    pthread_mutex_lock(&files->lock);
    cgrt_error *error = judge(save, find(files, place), &is_outdated);
    if (!error && !is_outdated)
        error = cg_file_replace(save->file);
    if (!error && !is_outdated)
        remember(files, file, place);
    else
        free(file);
    pthread_mutex_unlock(&files->lock);
    return error;
}

cgrt_error *cg_replacement_commit(const cg_replacement *save)
{
    const cg_file_place *place = cg_file_place_of(save->file);
    if (place->folder < 0)
        return cg_file_finish(save->file);
    cg_file_state state = {.version = save->version};
    known_file *file = NULL;
    CG_TRY(cg_file_fingerprint(cg_file_descriptor(save->file), place->path, &state.fingerprint));
    CG_TRY(cg_file_await_turn(save->file, &save->turn));
    CG_TRY(describe(place, &file));
    file->state = state;
    CG_TRY(replace_in_turn(save, file));
    return cg_file_finish(save->file);
}
