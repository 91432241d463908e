// The `cgrt` command: which subcommand runs, and with what.
#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BIT(option) (1U << OPTION_##option)

static const char *const option_names[OPTION_COUNT] = {
    [OPTION_BACKEND] = "--backend",
    [OPTION_OUTPUT] = "--output",
    [OPTION_JSON] = "--json",
    [OPTION_EPSILON] = "--epsilon",
    [OPTION_BETA] = "--beta",
    [OPTION_STEPS] = "--steps",
    [OPTION_ATTENTION] = "--attention",
    [OPTION_DIMS] = "--dims",
    [OPTION_GATES] = "--gates",
    [OPTION_WEIGHTS] = "--weights",
    [OPTION_LIMIT] = "--limit",
    [OPTION_SVG] = "--svg",
    [OPTION_K] = "-k",
    [OPTION_METRIC] = "--metric",
    [OPTION_STORAGE] = "--storage",
};

typedef struct command {
    const char *name;
    void (*run)(const arguments *given);
    unsigned files;
    unsigned required;
    unsigned optional;
    const char *usage;
    const char *summary;
} command;

static const command commands[] = {
    {"info", command_info, 0, 0, BIT(JSON), "[--json]",
     "The backend in use, its device, and why it fell back, if it did."},
    {"similarity", command_similarity, 2, 0, BIT(OUTPUT) | BIT(EPSILON),
     "QUERIES CORPUS [--epsilon E] [-o OUT.npy]",
     "The cosine of every query with every corpus row."},
    {"hopfield", command_hopfield, 2, BIT(BETA), BIT(OUTPUT) | BIT(STEPS) | BIT(ATTENTION),
     "PATTERNS QUERIES --beta B [--steps N] [-o OUT.npy] [--attention A.npy]",
     "softmax(B * QUERIES PATTERNS') PATTERNS, applied N times."},
    {"fuse", command_fuse, 1, BIT(DIMS) | BIT(GATES) | BIT(WEIGHTS), BIT(OUTPUT),
     "INPUT --dims 1024,512,... --gates GATES --weights WEIGHTS [-o OUT.npy]",
     "Fuses INPUT [batch][sum of dims] by GATES [experts][out] and WEIGHTS [sum of dims][out]."},
    {"search", command_search, 2, 0, BIT(K) | BIT(METRIC),
     "CORPUS QUERIES [-k 10] [--metric cosine|dot|l2]",
     "The exact best rows for each query; CORPUS is a vector file or a saved index."},
    {"index build", command_index_build, 1, BIT(OUTPUT), BIT(METRIC) | BIT(STORAGE),
     "VECTORS -o FILE [--metric cosine|dot|l2] [--storage f32|f16]",
     "Saves an index whose ids are the row numbers."},
    {"index info", command_index_info, 1, 0, BIT(JSON), "FILE [--json]",
     "Describes a saved index, and verifies its checksums."},
    {"replay", command_replay, 1, 0, BIT(LIMIT) | BIT(JSON) | BIT(SVG),
     "TRACE.csv [--limit BYTES] [--json] [--svg FILE]",
     "Runs an op,id,bytes trace through a pool and prints its peaks; - is standard input."},
};
enum { COMMANDS = sizeof commands / sizeof *commands };

double option_number(const arguments *given, option_id option, double otherwise)
{
    const char *text = given->options[option];
    if (!text)
        return otherwise;
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value))
        fail_usage("%s is \"%s\"; use a finite number such as 0.5", option_names[option], text);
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
        fail_usage("%s is \"%s\"; use a whole number from 1 to %" PRIu64, option_names[option],
                   text, most);
    return value;
}

static void print_help(const command *only)
{
    puts("Usage:");
    for (const command *each = commands; each < commands + COMMANDS; each++)
        if (!only || each == only)
            printf("  cgrt %s %s\n      %s\n", each->name, each->usage, each->summary);
    puts("\nOptions of every command:\n"
         "  --backend cuda|cpu|auto   overrides CGRT_BACKEND\n"
         "  -h, --help                this text\n"
         "  --version                 the library's version\n\n"
         "Vector files are .npy, .fvecs, .bvecs, .ivecs or .fbin, one vector a row.\n"
         "Without -o, results go to standard output as tab-separated rows.");
}

static const command *find_command(const char *group, const char *word)
{
    char name[128];
    snprintf(name, sizeof name, "%s%s", group, word);
    for (const command *each = commands; each < commands + COMMANDS; each++)
        if (strcmp(name, each->name) == 0)
            return each;
    fail_usage("there is no command \"%s\"; see cgrt --help", name);
}

// Returns how many words the option took.
static int read_option(char **words, arguments *given)
{
    const char *word = strcmp(words[0], "-o") == 0 ? option_names[OPTION_OUTPUT] : words[0];
    if (word[1] == 'k' && isdigit((unsigned char)word[2])) {
        given->options[OPTION_K] = word + 2;
        return 1;
    }
    size_t length = strcspn(word, "=");
    for (option_id option = 0; option < OPTION_COUNT; option++) {
        if (strncmp(word, option_names[option], length) != 0 || option_names[option][length])
            continue;
        bool is_switch = option == OPTION_JSON;
        const char *value = word[length] ? word + length + 1 : words[1];
        if (is_switch ? word[length] != '\0' : !value || !*value)
            fail_usage("%s %s value", option_names[option], is_switch ? "takes no" : "needs a");
        given->options[option] = is_switch ? "" : value;
        return is_switch || word[length] ? 1 : 2;
    }
    fail_usage("there is no option %s; see cgrt --help", word);
}

static void check_arguments(const command *chosen, const arguments *given, unsigned files)
{
    if (files != chosen->files)
        fail_usage("%s takes %u file%s, not %u: cgrt %s %s", chosen->name, chosen->files,
                   chosen->files == 1 ? "" : "s", files, chosen->name, chosen->usage);
    for (option_id option = 0; option < OPTION_COUNT; option++) {
        if (given->options[option] &&
            !((chosen->required | chosen->optional | BIT(BACKEND)) >> option & 1))
            fail_usage("%s has no option %s: cgrt %s %s", chosen->name, option_names[option],
                       chosen->name, chosen->usage);
        if (!given->options[option] && chosen->required >> option & 1)
            fail_usage("%s needs %s: cgrt %s %s", chosen->name,
                       option == OPTION_OUTPUT ? "-o" : option_names[option], chosen->name,
                       chosen->usage);
    }
}

static void run(char **words)
{
    const command *chosen = NULL;
    const char *group = "";
    arguments given = {0};
    unsigned files = 0;
    bool options_ended = false;
    while (*words) {
        const char *word = *words;
        if (options_ended || word[0] != '-' || !word[1]) {
            if (!chosen && !*group && strcmp(word, "index") == 0)
                group = "index ";
            else if (!chosen)
                chosen = find_command(group, word);
            else if (files++ < 2)
                given.files[files - 1] = word;
            words++;
        } else if (strcmp(word, "--") == 0) {
            options_ended = true;
            words++;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(chosen);
            return;
        } else if (strcmp(word, "--version") == 0) {
            printf("cgrt %s\n", cgrt_version());
            return;
        } else {
            words += read_option(words, &given);
        }
    }
    if (!chosen)
        fail_usage("no %scommand given; see cgrt --help", group);
    check_arguments(chosen, &given, files);
    chosen->run(&given);
}

int main(int count, char **words)
{
    run(words + (count > 0));
    if (fflush(stdout) != 0 || ferror(stdout))
        fail("standard output: %s", strerror(errno));
    return 0;
}
