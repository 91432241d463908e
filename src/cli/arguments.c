// The command line: which subcommand runs, and with what.
#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

const char *program_name;

// What getopt_long returns for a file, and for the long options: past every letter.
enum { PLAIN_WORD = 1, FIRST_OPTION = 256, VERSION_OPTION = FIRST_OPTION + OPTION_COUNT };

typedef enum value_kind { TEXT, SWITCH, INPUT_FILE, NAMED_INPUT_FILE, OUTPUT_FILE } value_kind;

static const struct {
    const char *name;
    value_kind value;
} options[OPTION_COUNT] = {
    [OPTION_BACKEND] = {"--backend", TEXT},
    [OPTION_OUTPUT] = {"--output", OUTPUT_FILE},
    [OPTION_JSON] = {"--json", SWITCH},
    [OPTION_EPSILON] = {"--epsilon", TEXT},
    [OPTION_BETA] = {"--beta", TEXT},
    [OPTION_STEPS] = {"--steps", TEXT},
    [OPTION_ATTENTION] = {"--attention", OUTPUT_FILE},
    [OPTION_DIMS] = {"--dims", TEXT},
    [OPTION_GATES] = {"--gates", INPUT_FILE},
    [OPTION_WEIGHTS] = {"--weights", INPUT_FILE},
    [OPTION_LIMIT] = {"--limit", TEXT},
    [OPTION_SVG] = {"--svg", OUTPUT_FILE},
    [OPTION_K] = {"-k", TEXT},
    [OPTION_METRIC] = {"--metric", TEXT},
    [OPTION_STORAGE] = {"--storage", TEXT},
    [OPTION_SELECT] = {"--select", TEXT},
    [OPTION_DIM] = {"--dim", TEXT},
    [OPTION_IDS] = {"--ids", INPUT_FILE},
    [OPTION_ATTRIBUTE] = {"--attribute", NAMED_INPUT_FILE},
    [OPTION_ROWS] = {"--rows", TEXT},
    [OPTION_SPACE] = {"--space", TEXT},
    [OPTION_WHERE] = {"--where", TEXT},
    [OPTION_AMONG] = {"--among", INPUT_FILE},
    [OPTION_EXCLUDE] = {"--exclude", INPUT_FILE},
    [OPTION_THRESHOLD] = {"--threshold", TEXT},
    [OPTION_GROUP_BY] = {"--group-by", TEXT},
    [OPTION_FROM_SPACE] = {"--from-space", TEXT},
    [OPTION_UPSERT] = {"--upsert", SWITCH},
    [OPTION_MISSING_OK] = {"--missing-ok", SWITCH},
};

const char *option_repeat(const arguments *given, option_id option, unsigned number)
{
    for (unsigned i = 0; i < given->use_count; i++)
        if (given->uses[i].option == option && number-- == 0)
            return given->uses[i].value;
    return NULL;
}

const char *option_input_path(const option_use *use)
{
    if (options[use->option].value != NAMED_INPUT_FILE)
        return options[use->option].value == INPUT_FILE ? use->value : NULL;
    const char *sign = strchr(use->value, '=');
    if (!sign)
        return NULL;
    if (sign == use->value || !sign[1])
        fail_usage("%s is \"%s\"; use NAME=FILE", options[use->option].name, use->value);
    return sign + 1;
}

double option_number(const arguments *given, option_id option, double otherwise)
{
    const char *text = given->options[option];
    if (!text)
        return otherwise;
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value))
        fail_usage("%s is \"%s\"; use a finite number such as 0.5", options[option].name, text);
    return value;
}

uint64_t option_count(const arguments *given, option_id option, uint64_t most, uint64_t otherwise)
{
    const char *text = given->options[option];
    if (!text)
        return otherwise;
    char *end = NULL;
    uint64_t value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || value < 1 || value > most)
        fail_usage("%s is \"%s\"; use a whole number from 1 to %" PRIu64, options[option].name,
                   text, most);
    return value;
}

static void print_help(const command *commands, const command *only)
{
    puts("Usage:");
    for (const command *each = commands; each->name; each++)
        if (!only || each == only)
            printf("  %s %s %s\n      %s\n", program_name, each->name, each->usage, each->summary);
    puts(
        "\nOptions of every command:\n"
        "  --backend cuda|cpu|auto   overrides CGRT_BACKEND\n"
        "  -h, --help                this text\n"
        "  --version                 the library's version\n\n"
        "Options of every command that reads vectors:\n"
        "  --select NAME             the array or column to take: once, or once for each file\n"
        "  --dim N                   the length of a row, for raw float32 files\n\n"
        "Options wherever rows go into an index, a search of vectors too:\n"
        "  --ids FILE                the rows' ids, one a line or as .npy, or a column's name\n"
        "  --attribute NAME=FILE     a number for each row, to filter by: uint64, or else\n"
        "                            as NAME:int64=FILE or NAME:float64=FILE; FILE may be\n"
        "                            a column's name, and NAME alone is that column\n"
        "  --rows device|host        on the host, a GPU holds only the rows' codes\n"
        "  --space NAME              the space to use, in an index with several\n\n"
        "FILTERS:\n"
        "  --where 'NAME==3'         also != < <= > >=, 'NAME in 3,4', all_bits any_bits no_bits,\n"
        "                            joined by and, or, not and brackets\n"
        "  --among FILE, --exclude FILE   the only ids to find, and ids never to find\n\n"
        "Options of search and graph:\n"
        "  --threshold T             the least score, or for l2 the largest distance;\n"
        "                            without -k, every hit within it\n"
        "  --group-by NAME           search finds the best row for each value of the attribute\n"
        "  --from-space NAME         graph takes each row's query from this space\n\n"
        "Vector files are .npy, .fvecs, .bvecs, .ivecs or .fbin, one vector a row. The Python\n"
        "package adds .npz, safetensors, Parquet, Arrow, HDF5, FAISS, word2vec, GloVe, JSON,\n"
        "CSV and DiskANN. A file named - is standard input or output. Without -o, results go to\n"
        "standard output as tab-separated rows. See man cgrt.");
}

// Whether the word leads a name of two words, as "index" does.
static bool is_group(const command *commands, const char *word)
{
    for (const command *each = commands; each->name; each++)
        if (strncmp(each->name, word, strlen(word)) == 0 && each->name[strlen(word)] == ' ')
            return true;
    return false;
}

static const command *find_command(const command *commands, const char *group, const char *word)
{
    char name[128];
    snprintf(name, sizeof name, "%s%s%s", group, *group ? " " : "", word);
    for (const command *each = commands; each->name; each++)
        if (strcmp(name, each->name) == 0)
            return each;
    fail_usage("there is no command \"%s\"; see %s --help", name, program_name);
}

static void check_arguments(const command *chosen, const arguments *given, unsigned files)
{
    if (files != chosen->files)
        fail_usage("%s takes %u file%s, not %u: %s %s %s", chosen->name, chosen->files,
                   chosen->files == 1 ? "" : "s", files, program_name, chosen->name, chosen->usage);
    for (option_id option = 0; option < OPTION_COUNT; option++) {
        if (given->options[option] &&
            !((chosen->required | chosen->optional | BIT(BACKEND)) >> option & 1))
            fail_usage("%s has no option %s: %s %s %s", chosen->name, options[option].name,
                       program_name, chosen->name, chosen->usage);
        if (!given->options[option] && chosen->required >> option & 1)
            fail_usage("%s needs %s: %s %s %s", chosen->name,
                       option == OPTION_OUTPUT ? "-o" : options[option].name, program_name,
                       chosen->name, chosen->usage);
    }
}

static bool is_same_file(const char *one, const char *other)
{
    struct stat first;
    struct stat second;
    return !is_standard_stream(one) && !is_standard_stream(other) && stat(one, &first) == 0 &&
           stat(other, &second) == 0 && S_ISREG(first.st_mode) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static void refuse_overwriting(const arguments *given, const char *input_path, unsigned allowed)
{
    for (option_id option = 0; option < OPTION_COUNT; option++)
        if (options[option].value == OUTPUT_FILE && given->options[option] &&
            !(allowed >> option & 1) && is_same_file(input_path, given->options[option]))
            fail_usage("%s %s would overwrite the input %s; name another file",
                       options[option].name, given->options[option], input_path);
}

bool is_same_output(const char *one, const char *other)
{
    if (strcmp(one, other) == 0)
        return true;
    char paths[2][PATH_MAX];
    struct stat folders[2];
    const char *names[2];
    for (int i = 0; i < 2; i++) {
        const char *path = i ? other : one;
        const char *slash = strrchr(path, '/');
        names[i] = slash ? slash + 1 : path;
        snprintf(paths[i], sizeof paths[i], "%s", path);
        if (is_standard_stream(path) || stat(path, &folders[i]) == 0)
            return is_same_file(one, other);
        if (stat(dirname(paths[i]), &folders[i]) != 0)
            return false;
    }
    return folders[0].st_dev == folders[1].st_dev && folders[0].st_ino == folders[1].st_ino &&
           strcmp(names[0], names[1]) == 0;
}

// Whether the result is a later state of this file, and so may take its place.
static bool is_updated(const command *chosen, unsigned file)
{
    if (file == 1)
        return strcmp(chosen->name, "hopfield") == 0;
    return strcmp(chosen->name, "index add") == 0 || strcmp(chosen->name, "index remove") == 0;
}

// The name of a report or of an index must not promise another format. A matrix checks its own.
static void check_output_name(const command *chosen, arguments *given)
{
    const char *path = given->options[OPTION_OUTPUT];
    if (chosen->optional & BIT(JSON)) {
        if (output_is_named(path, ".json"))
            given->options[OPTION_JSON] = "";
        output_require_format(path,
                              given->options[OPTION_JSON] ? ".json .txt" : ".tsv .csv .txt .json");
    } else if (strncmp(chosen->name, "index ", strlen("index ")) == 0) {
        output_require_format(path, ".index");
    }
}

static void check_files(const command *chosen, const arguments *given)
{
    unsigned piped = 0;
    for (unsigned i = 0; i < chosen->files; i++) {
        refuse_overwriting(given, given->files[i], is_updated(chosen, i) ? BIT(OUTPUT) : 0);
        piped += is_standard_stream(given->files[i]);
    }
    for (const option_use *use = given->uses; use < given->uses + given->use_count; use++) {
        const char *path = option_input_path(use);
        if (!path)
            continue;
        refuse_overwriting(given, path, 0);
        piped += is_standard_stream(path);
    }
    if (piped > 1)
        fail_usage("standard input can be read only once, but %u files are -", piped);
}

typedef struct command_line {
    const command *commands;
    const char *group;
    const command *chosen;
    unsigned files;
    arguments given;
} command_line;

static void take_word(command_line *line, const char *word)
{
    if (!line->chosen && !*line->group && is_group(line->commands, word))
        line->group = word;
    else if (!line->chosen)
        line->chosen = find_command(line->commands, line->group, word);
    else if (line->files++ < 2)
        line->given.files[line->files - 1] = word;
}

static option_id option_of(int code)
{
    if (code == 'k' || code == 'o')
        return code == 'k' ? OPTION_K : OPTION_OUTPUT;
    return (option_id)(code - FIRST_OPTION);
}

static void take_option(arguments *given, option_id option, const char *value)
{
    if (options[option].value == SWITCH)
        value = "";
    else if (!value || !*value)
        fail_usage("%s needs a value", options[option].name);
    if (option == OPTION_K && *value == '=')
        value++;
    bool names_one_file =
        options[option].value == INPUT_FILE || options[option].value == OUTPUT_FILE;
    if (names_one_file && given->options[option])
        fail_usage("%s is given twice, but takes one file", options[option].name);
    given->options[option] = value;
    given->uses[given->use_count++] = (option_use){option, value};
}

static _Noreturn void refuse_option(const char *word)
{
    if (optopt >= FIRST_OPTION || optopt == 'h')
        fail_usage("%.*s takes no value", (int)strcspn(word, "="), word);
    if (optopt)
        fail_usage("there is no option -%c; see %s --help", optopt, program_name);
    fail_usage("there is no option %s; see %s --help", word, program_name);
}

// Returns false if it has answered --help or --version.
static bool parse(command_line *line, int count, char **words)
{
    struct option known[OPTION_COUNT + 3] = {{"help", no_argument, NULL, 'h'},
                                             {"version", no_argument, NULL, VERSION_OPTION}};
    for (int i = 0; i < OPTION_COUNT; i++)
        known[i + 2] = (struct option){options[i].name + strspn(options[i].name, "-"),
                                       options[i].value == SWITCH ? no_argument : required_argument,
                                       NULL, FIRST_OPTION + i};
    // Starts afresh, since MPI may have used it. The "-" keeps files in order among the options.
    optind = 0;
    for (int code = 0; (code = getopt_long(count, words, "-:hk:o:", known, NULL)) != -1;) {
        switch (code) {
        case 'h':
            print_help(line->commands, line->chosen);
            return false;
        case VERSION_OPTION:
            printf("%s %s\n", program_name, cgrt_version());
            return false;
        case PLAIN_WORD:
            take_word(line, optarg);
            break;
        case '?':
            refuse_option(words[optind - 1]);
        case ':':
            take_option(&line->given, option_of(optopt), NULL);
            break;
        default:
            take_option(&line->given, option_of(code), optarg);
        }
    }
    while (optind < count)
        take_word(line, words[optind++]);
    if (!line->chosen)
        fail_usage("no %s%scommand given; see %s --help", line->group, *line->group ? " " : "",
                   program_name);
    return true;
}

void run_command(const char *name, const command *commands, int count, char **words)
{
    program_name = name;
    command_line line = {.commands = commands, .group = ""};
    line.given.uses = allocate((uint64_t)count, sizeof(option_use));
    if (parse(&line, count, words)) {
        check_arguments(line.chosen, &line.given, line.files);
        check_files(line.chosen, &line.given);
        check_output_name(line.chosen, &line.given);
        line.chosen->run(&line.given);
    }
    free(line.given.uses);
    if (fflush(stdout) != 0 || ferror(stdout))
        fail("standard output: %s", strerror(errno));
}
