// Opening inputs: files, pipes, and the formats that the Python package's converter reads.
#include "cli/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef CG_DATA_FROM_BIN
#define CG_DATA_FROM_BIN "../share/cgrt"
#endif

// A file with no name in any folder, so that nothing is left however the command ends.
typedef struct scratch_file {
    int descriptor;
    char path[32];
} scratch_file;

typedef struct copied_pipe {
    const char *path;
    scratch_file copy;
    struct copied_pipe *next;
} copied_pipe;

// The columns that --ids and --attribute name, each copied out as a list.
enum { MOST_COLUMNS = CGRT_INDEX_MAX_ATTRIBUTES + 1 };
static struct {
    char *name;
    scratch_file list;
} columns[MOST_COLUMNS];
static unsigned column_count;

bool is_standard_stream(const char *path)
{
    return strcmp(path, "-") == 0;
}

const char *input_name(const char *path)
{
    return is_standard_stream(path) ? "standard input" : path;
}

static scratch_file scratch_open(void)
{
    const char *folder = getenv("TMPDIR");
    folder = folder && *folder ? folder : "/tmp";
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/cgrt.XXXXXX", folder);
    scratch_file file = {.descriptor = mkstemp(name)};
    if (file.descriptor < 0)
        fail("no temporary file can be made in %s: %s; set TMPDIR", folder, strerror(errno));
    unlink(name);
    snprintf(file.path, sizeof file.path, "/proc/self/fd/%d", file.descriptor);
    return file;
}

static scratch_file copy_pipe(const char *path)
{
    FILE *from = is_standard_stream(path) ? stdin : fopen(path, "rbe");
    if (!from)
        fail("%s: %s", path, strerror(errno));
    scratch_file copy = scratch_open();
    FILE *to = fopen(copy.path, "wbe");
    static char bytes[1 << 16];
    for (size_t count = 0; to && !ferror(to) && (count = fread(bytes, 1, sizeof bytes, from));)
        fwrite(bytes, 1, count, to);
    if (ferror(from))
        fail("%s: %s", input_name(path), strerror(errno));
    if (!to || ferror(to) || fclose(to) != 0)
        fail("%s cannot be copied to a temporary file: %s; set TMPDIR", input_name(path),
             strerror(errno));
    if (from != stdin)
        fclose(from);
    return copy;
}

const char *input_as_file(const char *path)
{
    static copied_pipe *copies;
    struct stat status;
    if (!is_standard_stream(path) && (stat(path, &status) != 0 || !S_ISFIFO(status.st_mode)))
        return path;
    for (const copied_pipe *each = copies; each; each = each->next)
        if (strcmp(each->path, path) == 0)
            return each->copy.path;
    copied_pipe *made = allocate(1, sizeof *made);
    *made = (copied_pipe){path, copy_pipe(path), copies};
    copies = made;
    return made->copy.path;
}

// An option that is given once is for every file; otherwise the files take its values in order.
static const char *value_for(const arguments *given, option_id option, const char *path)
{
    if (!option_repeat(given, option, 1))
        return given->options[option];
    const char *files[] = {given->files[0], given->files[1], given->options[OPTION_GATES],
                           given->options[OPTION_WEIGHTS]};
    unsigned place = 0;
    for (size_t i = 0; i < sizeof files / sizeof *files && files[i] != path; i++)
        place += files[i] != NULL;
    return option_repeat(given, option, place);
}

static bool has_several_inputs(const arguments *given)
{
    return given->files[1] || given->options[OPTION_GATES];
}

// The one that `make install` puts with the Python package, found from this program's own place.
static const char *installed_converter(void)
{
    static char path[PATH_MAX + sizeof CG_DATA_FROM_BIN "/cgrt-convert"];
    char *slash = realpath("/proc/self/exe", path) ? strrchr(path, '/') : NULL;
    if (slash)
        memcpy(slash + 1, CG_DATA_FROM_BIN "/cgrt-convert",
               sizeof CG_DATA_FROM_BIN "/cgrt-convert");
    return path;
}

static pid_t start_converter(const char *name, const char **words, int cause_descriptor)
{
    posix_spawn_file_actions_t actions;
    pid_t child = 0;
    int problem = posix_spawn_file_actions_init(&actions);
    if (!problem)
        problem = posix_spawn_file_actions_adddup2(&actions, cause_descriptor, STDOUT_FILENO);
    if (!problem)
        problem = posix_spawnp(&child, words[0], &actions, NULL, (char **)words, environ);
    if (problem == ENOENT && strcmp(words[0], "cgrt-convert") == 0)
        problem =
            posix_spawn(&child, installed_converter(), &actions, NULL, (char **)words, environ);
    if (problem)
        fail("%s is not a .npy, .fvecs, .bvecs, .ivecs or .fbin file, and %s, which reads other "
             "formats, does not start (%s); install cgrt's Python package with its formats: "
             "pip install './ffi/python[formats]' in cgrt's source",
             name, words[0], strerror(problem));
    posix_spawn_file_actions_destroy(&actions);
    return child;
}

// The converter writes a .npy file, or prints the cause of its failure on its standard output.
static scratch_file convert(const arguments *given, const char *path, bool for_index, input *source)
{
    enum { FIXED_WORDS = 7 };
    static scratch_file ids;
    ids = for_index ? scratch_open() : ids;
    const char *program = getenv("CGRT_CONVERTER");
    const char *select = value_for(given, OPTION_SELECT, path);
    const char *dim = value_for(given, OPTION_DIM, path);
    bool is_shared = has_several_inputs(given) && !option_repeat(given, OPTION_SELECT, 1);
    scratch_file rows = scratch_open();
    scratch_file cause = scratch_open();
    const char *words[FIXED_WORDS + 2 * MOST_COLUMNS + 1] = {program && *program ? program
                                                                                 : "cgrt-convert",
                                                             input_as_file(path),
                                                             rows.path,
                                                             select ? select : "",
                                                             dim ? dim : "",
                                                             is_shared ? "shared" : "",
                                                             for_index ? ids.path : ""};
    for (unsigned i = 0; for_index && i < column_count; i++) {
        words[FIXED_WORDS + 2 * i] = columns[i].name;
        words[FIXED_WORDS + 2 * i + 1] = columns[i].list.path;
    }
    pid_t child = start_converter(input_name(path), words, cause.descriptor);
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    char line[4096] = "";
    if (status != 0 && pread(cause.descriptor, line, sizeof line - 1, 0) > 0)
        fail("%s: %.*s", input_name(path), (int)strcspn(line, "\n"), line);
    if (status != 0)
        fail("%s: %s stopped with %s %d", input_name(path), words[0],
             WIFSIGNALED(status) ? "signal" : "status",
             WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
    if (pread(cause.descriptor, source->metric, sizeof source->metric - 1, 0) < 0)
        fail("%s: %s", source->name, strerror(errno));
    if (for_index && lseek(ids.descriptor, 0, SEEK_END) > 0)
        source->ids_path = ids.path;
    close(cause.descriptor);
    return rows;
}

static input open_vectors(const arguments *given, const char *path, bool for_index)
{
    uint64_t dim = option_count(given, OPTION_DIM, CGRT_MAX_DIM, 0);
    input source = {.name = input_name(path)};
    bool opened = vector_file_open(&source.file, input_as_file(path));
    if (source.file.is_foreign || source.file.is_folder) {
        vector_file_close(&source.file);
        scratch_file rows = convert(given, path, for_index, &source);
        opened = vector_file_open(&source.file, rows.path);
        close(rows.descriptor);
    } else if (opened && for_index && column_count) {
        fail("there is no file %s, and %s has no named columns; use --ids FILE or --attribute "
             "NAME=FILE",
             columns[0].name, source.name);
    } else if (opened && given->options[OPTION_SELECT] && !has_several_inputs(given)) {
        fail("%s: its vectors have no name; leave out --select", source.name);
    }
    if (!opened)
        fail("%s: %s", source.name, source.file.problem);
    if (dim && !option_repeat(given, OPTION_DIM, 1) && source.file.columns != dim &&
        !given->options[OPTION_GATES])
        fail("%s has %" PRIu64 " columns, but --dim is %" PRIu64, source.name, source.file.columns,
             dim);
    return source;
}

input input_open(const arguments *given, const char *path)
{
    return open_vectors(given, path, false);
}

const char *input_list_path(const char *list)
{
    for (unsigned i = 0; i < column_count; i++)
        if (strcmp(columns[i].name, list) == 0)
            return columns[i].list.path;
    return input_as_file(list);
}

static void note_column(const char *name)
{
    for (unsigned i = 0; i < column_count; i++)
        if (strcmp(columns[i].name, name) == 0)
            return;
    columns[column_count].name = memcpy(allocate(strlen(name) + 1, 1), name, strlen(name));
    columns[column_count++].list = scratch_open();
}

static bool is_file(const char *list)
{
    struct stat status;
    return is_standard_stream(list) || (stat(list, &status) == 0 && !S_ISDIR(status.st_mode));
}

input input_open_rows(const arguments *given, const char *path)
{
    if (given->options[OPTION_IDS] && !is_file(given->options[OPTION_IDS]))
        note_column(given->options[OPTION_IDS]);
    given_attribute named[CGRT_INDEX_MAX_ATTRIBUTES];
    for (unsigned i = 0, count = given_attributes(given, named); i < count; i++)
        if (!named[i].path || !is_file(named[i].path))
            note_column(named[i].path ? named[i].path : named[i].name);
    return open_vectors(given, path, true);
}

void input_read(input *source, uint64_t first_row, uint64_t rows, float *values)
{
    if (!vector_file_read(&source->file, first_row, rows, values))
        fail("%s: %s", source->name, source->file.problem);
}

void input_require_columns(const input *one, const input *other)
{
    if (one->file.columns != other->file.columns)
        fail("%s has %" PRIu64 " columns but %s has %" PRIu64, one->name, one->file.columns,
             other->name, other->file.columns);
}
