// The `cgrt` command and its subcommands.
#include "cli/cli.h"

static const command commands[] = {
    {"info", command_info, 0, 0, BIT(JSON), "[--json]",
     "The backend in use, its device, and why it fell back, if it did."},
    {"selftest", command_selftest, 0, 0, BIT(JSON), "[--json]",
     "Checks this machine's kernels, index, pools and transfers against float64, and times them."},
    {"similarity", command_similarity, 2, 0, READING | BIT(OUTPUT) | BIT(EPSILON),
     "QUERIES CORPUS [--epsilon E] [-o OUT.npy]",
     "The cosine of every query with every corpus row."},
    {"hopfield", command_hopfield, 2, BIT(BETA),
     READING | BIT(OUTPUT) | BIT(STEPS) | BIT(ATTENTION),
     "PATTERNS QUERIES --beta B [--steps N] [-o OUT.npy] [--attention A.npy]",
     "softmax(B * QUERIES PATTERNS') PATTERNS, applied N times."},
    {"fuse", command_fuse, 1, BIT(DIMS) | BIT(GATES) | BIT(WEIGHTS), READING | BIT(OUTPUT),
     "INPUT --dims 1024,512,... --gates GATES --weights WEIGHTS [-o OUT.npy]",
     "Fuses INPUT [batch][sum of dims] by GATES [experts][out] and WEIGHTS [sum of dims][out]."},
    SEARCH_COMMAND(command_search),
    {"graph", command_graph, 1, 0, SEARCHING | BIT(FROM_SPACE),
     "CORPUS [-k 10] [--metric cosine|dot|l2] [FILTERS] [--json] [-o FILE]",
     "Each row's best rows among the others; the query is the row's id."},
    {"index build", command_index_build, 1, BIT(OUTPUT), INDEXING | BIT(METRIC) | BIT(STORAGE),
     "VECTORS -o FILE [--metric cosine|dot|l2] [--storage f32|f16|bf16] [--ids FILE]",
     "Saves an index of the vectors."},
    {"index add", command_index_add, 2, 0, INDEXING | BIT(UPSERT) | BIT(OUTPUT),
     "FILE VECTORS [--ids FILE] [--upsert] [-o FILE]",
     "Adds all the vectors to a saved index, or none; numbering never reuses an id."},
    {"index remove", command_index_remove, 1, 0,
     BIT(IDS) | FILTERING | BIT(MISSING_OK) | BIT(ROWS) | BIT(OUTPUT),
     "FILE (--ids FILE [--missing-ok] | FILTERS) [-o FILE]", "Removes rows from a saved index."},
    {"index ids", command_index_ids, 1, 0, FILTERING | BIT(JSON) | BIT(ROWS) | BIT(OUTPUT),
     "FILE [FILTERS] [--json] [-o FILE]", "Lists a saved index's ids, in rising order."},
    {"index count", command_index_count, 1, 0, FILTERING | BIT(JSON) | BIT(ROWS),
     "FILE [FILTERS] [--json]", "Counts a saved index's rows."},
    {"index info", command_index_info, 1, 0, BIT(JSON), "FILE [--json]",
     "Describes a saved index, and verifies its checksums."},
    {"convert", command_convert, 1, 0, READING | BIT(OUTPUT),
     "VECTORS [--select NAME] [--dim N] [-o OUT.npy]",
     "Writes the vectors of a file in any known format as float32 rows."},
    {"replay", command_replay, 1, 0, BIT(LIMIT) | BIT(JSON) | BIT(SVG),
     "TRACE.csv [--limit BYTES] [--json] [--svg FILE]",
     "Runs an op,id,bytes trace through a pool and prints its peaks; - is standard input."},
    {"bench memory", command_bench_memory, 0, 0, 0, "",
     "Times allocations, copies and fills on this machine, and shows what pools hold."},
    {0},
};

int main(int count, char **words)
{
    run_command("cgrt", commands, count, words);
    return 0;
}
