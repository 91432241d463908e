// The command line: which subcommand runs, and with what.
#include "cli/cli.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *program_name;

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

static void print_help(const command *commands, const command *only)
{
    puts("Usage:");
    for (const command *each = commands; each->name; each++)
        if (!only || each == only)
            printf("  %s %s %s\n      %s\n", program_name, each->name, each->usage, each->summary);
    puts("\nOptions of every command:\n"
         "  --backend cuda|cpu|auto   overrides CGRT_BACKEND\n"
         "  -h, --help                this text\n"
         "  --version                 the library's version\n\n"
         "Vector files are .npy, .fvecs, .bvecs, .ivecs or .fbin, one vector a row.\n"
         "Without -o, results go to standard output as tab-separated rows.");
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
    fail_usage("there is no option %s; see %s --help", word, program_name);
}

static void check_arguments(const command *chosen, const arguments *given, unsigned files)
{
    if (files != chosen->files)
        fail_usage("%s takes %u file%s, not %u: %s %s %s", chosen->name, chosen->files,
                   chosen->files == 1 ? "" : "s", files, program_name, chosen->name, chosen->usage);
    for (option_id option = 0; option < OPTION_COUNT; option++) {
        if (given->options[option] &&
            !((chosen->required | chosen->optional | BIT(BACKEND)) >> option & 1))
            fail_usage("%s has no option %s: %s %s %s", chosen->name, option_names[option],
                       program_name, chosen->name, chosen->usage);
        if (!given->options[option] && chosen->required >> option & 1)
            fail_usage("%s needs %s: %s %s %s", chosen->name,
                       option == OPTION_OUTPUT ? "-o" : option_names[option], program_name,
                       chosen->name, chosen->usage);
    }
}

static void run(const command *commands, char **words)
{
    const command *chosen = NULL;
    const char *group = "";
    arguments given = {0};
    unsigned files = 0;
    bool options_ended = false;
    while (*words) {
        const char *word = *words;
        if (options_ended || word[0] != '-' || !word[1]) {
            if (!chosen && !*group && is_group(commands, word))
                group = word;
            else if (!chosen)
                chosen = find_command(commands, group, word);
            else if (files++ < 2)
                given.files[files - 1] = word;
            words++;
        } else if (strcmp(word, "--") == 0) {
            options_ended = true;
            words++;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(commands, chosen);
            return;
        } else if (strcmp(word, "--version") == 0) {
            printf("%s %s\n", program_name, cgrt_version());
            return;
        } else {
            words += read_option(words, &given);
        }
    }
    if (!chosen)
        fail_usage("no %s%scommand given; see %s --help", group, *group ? " " : "", program_name);
    check_arguments(chosen, &given, files);
    chosen->run(&given);
}

void run_command(const char *name, const command *commands, char **words)
{
    program_name = name;
    run(commands, words);
    if (fflush(stdout) != 0 || ferror(stdout))
        fail("standard output: %s", strerror(errno));
}
