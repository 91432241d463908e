#include "index/file/known_files.h"

#include "index/file/records.h"
#include "index/history.h"

#include <stdlib.h>
#include <string.h>

// A file is known by where it is, since every save gives it a new inode.
struct cg_known_file {
    cg_known_file *older;
    cg_file_state state;
    // Each of the three outlasts something else: a move of the folder, a new folder under the old
    // name, and a link that now leads elsewhere. A path that cannot be found out is "".
    cg_folder_id folder;
    const char *name;
    const char *resolved_path;
    const char *given_path;
    char text[];
};

struct cg_known_files {
    pthread_mutex_t lock;
    // None is ever forgotten, since a save to a forgotten file could lose another writer's rows.
    cg_known_file *newest;
    atomic_bool is_rewriting;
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
    for (cg_known_file *each = files->newest, *older = NULL; each; each = older) {
        older = each->older;
        free(each);
    }
    pthread_mutex_destroy(&files->lock);
    free(files);
}

cgrt_error *cg_known_file_make(const cg_file_place *place, cg_known_file **file)
{
    const char *name = cg_file_place_name(place);
    cg_known_file *made = calloc(1, sizeof *made + strlen(name) + strlen(place->resolved_path) +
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

static bool is_at(const cg_known_file *file, const cg_file_place *place)
{
    return is_same_path(file->resolved_path, place->resolved_path) ||
           (cg_is_same_folder(&file->folder, &place->folder_id) &&
            strcmp(file->name, cg_file_place_name(place)) == 0);
}

cgrt_error *cg_known_files_enter(cgrt_index *index, cg_known_files **files)
{
    CG_TRY(files_of(index, files));
    pthread_mutex_lock(&(*files)->lock);
    return NULL;
}

void cg_known_files_leave(cg_known_files *files)
{
    pthread_mutex_unlock(&files->lock);
}

const cg_file_state *cg_known_files_find(const cg_known_files *files, const cg_file_place *place)
{
    const cg_file_state *by_given_path = NULL;
    for (const cg_known_file *each = files->newest; each; each = each->older) {
        if (is_at(each, place))
            return &each->state;
        if (!by_given_path && is_same_path(each->given_path, place->absolute_path))
            by_given_path = &each->state;
    }
    return by_given_path;
}

void cg_known_files_remember(cg_known_files *files, cg_known_file *file, const cg_file_place *place,
                             const cg_file_state *state)
{
    file->state = *state;
    file->older = files->newest;
    files->newest = file;
    for (cg_known_file **link = &file->older, *each = NULL; (each = *link);) {
        bool is_same = is_at(each, place);
        // Under another name, it is still the file that was just written.
        if (is_same)
            each->state = file->state;
        if (is_same && strcmp(each->given_path, file->given_path) == 0) {
            *link = each->older;
            free(each);
        } else {
            link = &each->older;
        }
    }
}

bool cg_known_files_claim_rewrite(cg_known_files *files)
{
    return !atomic_exchange(&files->is_rewriting, true);
}

void cg_known_files_end_rewrite(cg_known_files *files)
{
    files->is_rewriting = false;
}

void cg_file_state_describe(cg_file_state *state, const cg_snapshot *snapshot)
{
    state->version = snapshot->version;
    state->mark = snapshot->mark;
    state->next_id = snapshot->next_id;
    state->space_count = cg_snapshot_schema(snapshot)->space_count;
    state->attribute_count = cg_snapshot_schema(snapshot)->attribute_count;
}

static cgrt_error *refuse(cgrt_error_code code, const char *path, const char *cause)
{
    return cg_error(code, "%s is kept, because %s; or save elsewhere, or choose to overwrite it",
                    path, cause);
}

cgrt_error *cg_file_state_check(const cg_file_state *known, cg_input *file, const cgrt_index *saved,
                                uint64_t version)
{
    bool matches = false;
    CG_TRY(cg_file_matches(file, &known->extent, &matches));
    if (!matches)
        return refuse(CGRT_ERROR_CONFLICT, file->name,
                      "another writer has changed it since this index was loaded from it or saved "
                      "to it; load it again");
    if (known->has_other_parts)
        return refuse(CGRT_ERROR_INVALID_ARGUMENT, file->name,
                      "this index holds only a part of its rows; load it whole");
    if (known->has_unknown_section)
        return refuse(CGRT_ERROR_UNSUPPORTED, file->name,
                      "it has an optional section that would be lost; upgrade the library");
    if (saved->frozen && known->version > version)
        return refuse(CGRT_ERROR_CONFLICT, file->name,
                      "it holds a later state than this snapshot; save the index itself");
    return NULL;
}
