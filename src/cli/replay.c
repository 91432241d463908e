// cgrt replay
#include "cli/cli.h"
#include "cli/trace.h"

#include <math.h>
#include <stdlib.h>

enum { PLOT_POINTS = 720, PLOT_LEFT = 80, PLOT_TOP = 50, PLOT_HEIGHT = 300 };
enum { RESERVED, REQUESTED, SERIES };

// The largest value in each stretch of the trace, so that no peak is lost.
typedef struct plot {
    uint64_t points;
    uint64_t values[SERIES][PLOT_POINTS];
} plot;

static cgrt_pool_stats stats_of(cgrt_pool *pool)
{
    cgrt_pool_stats stats;
    cgrt_pool_stats_init(&stats, sizeof stats);
    check(cgrt_pool_get_stats(pool, &stats));
    return stats;
}

static void write_svg(FILE *svg, const plot *chart, uint64_t steps, const cgrt_pool_stats *stats)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    static const char *const colours[SERIES] = {"#c2571a", "#1f6fb2"};
    const double peaks[SERIES] = {(double)stats->peak_reserved_bytes,
                                  (double)stats->peak_requested_bytes};
    int unit = peaks[RESERVED] < 1 ? 0 : (int)(log2(peaks[RESERVED]) / 10);
    double unit_bytes = ldexp(1, 10 * unit);
    double tick = exp2(ceil(log2(fmax(peaks[RESERVED], 1) / 8)));
    int ticks = (int)ceil(fmax(peaks[RESERVED], 1) / tick);
    const int bottom = PLOT_TOP + PLOT_HEIGHT;

    fputs(
        "<svg xmlns='http://www.w3.org/2000/svg' width='840' height='400' font-family='sans-serif' "
        "font-size='13'>\n<rect width='840' height='400' fill='white'/>\n",
        svg);
    for (int i = 0; i <= ticks; i++) {
        int y = bottom - i * PLOT_HEIGHT / ticks;
        fprintf(svg,
                "<path d='M%d %dh%d' stroke='#ddd'/><text x='%d' y='%d' text-anchor='end'>%g "
                "%s</text>\n",
                PLOT_LEFT, y, PLOT_POINTS, PLOT_LEFT - 8, y + 4, i * tick / unit_bytes,
                units[unit]);
    }
    for (int series = 0; series < SERIES; series++) {
        fprintf(svg, "<polyline fill='none' stroke='%s' stroke-width='1.5' points='%d,%d",
                colours[series], PLOT_LEFT, bottom);
        for (uint64_t i = 0; i < chart->points; i++)
            fprintf(svg, " %.1f,%.1f",
                    PLOT_LEFT + (double)((i + 1) * PLOT_POINTS) / (double)chart->points,
                    bottom - (double)chart->values[series][i] / (ticks * tick) * PLOT_HEIGHT);
        fprintf(svg, "'/>\n<text x='%d' y='28' fill='%s'>%s, peak %.2f %s</text>\n",
                PLOT_LEFT + series * 240, colours[series],
                series == RESERVED ? "reserved" : "requested", peaks[series] / unit_bytes,
                units[unit]);
    }
    fprintf(svg,
            "<text x='%d' y='%d'>0</text><text x='%d' y='%d' text-anchor='end'>%" PRIu64
            " operations</text>\n</svg>\n",
            PLOT_LEFT, bottom + 22, PLOT_LEFT + PLOT_POINTS, bottom + 22, steps);
}

static void run_steps(const session *work, const char *path, const trace *recorded, plot *chart)
{
    void **blocks = allocate(recorded->count, sizeof *blocks);
    for (uint64_t i = 0; i < recorded->count; i++) {
        const trace_step *step = &recorded->steps[i];
        cgrt_error *error =
            step->frees ? cgrt_pool_free(work->pool, work->stream, blocks[step->allocation])
                        : cgrt_pool_alloc(work->pool, work->stream, step->bytes, &blocks[i]);
        if (error)
            fail("%s, line %" PRIu64 ": %s", path, step->line, cgrt_error_get_message(error));
        if (!chart->points)
            continue;
        cgrt_pool_stats now = stats_of(work->pool);
        const uint64_t values[SERIES] = {now.reserved_bytes, now.requested_bytes};
        for (int series = 0; series < SERIES; series++) {
            uint64_t *point = &chart->values[series][i * chart->points / recorded->count];
            *point = values[series] > *point ? values[series] : *point;
        }
    }
    free(blocks);
}

void command_replay(const arguments *given)
{
    // The memory is never touched, so a small machine can replay a large card's trace on its CPU.
    cgrt_pool_config config;
    cgrt_pool_config_init(&config, sizeof config);
    config.initial_size = 0;
    config.flags = CGRT_POOL_OVERCOMMIT;
    config.max_size = option_count(given, OPTION_LIMIT, (uint64_t)1 << 44, (uint64_t)1 << 38);
    trace recorded = trace_read(given->files[0]);
    session work = {.context = open_context(given, CGRT_DEVICE_AUTO)};
    check(cgrt_pool_create(work.context, &config, &work.pool));
    check(cgrt_stream_get(work.context, CGRT_ROLE_GENERAL, &work.stream));

    const char *svg_path = given->options[OPTION_SVG];
    output svg = output_open(svg_path);
    plot chart = {
        .points = !svg_path ? 0 : (recorded.count < PLOT_POINTS ? recorded.count : PLOT_POINTS)};
    run_steps(&work, given->files[0], &recorded, &chart);
    cgrt_pool_stats stats = stats_of(work.pool);
    if (svg_path)
        write_svg(svg.stream, &chart, recorded.count, &stats);
    output_commit(&svg);

    double ratio = stats.peak_requested_bytes
                       ? (double)stats.peak_reserved_bytes / (double)stats.peak_requested_bytes
                       : 1;
    if (given->options[OPTION_JSON])
        printf("{\"peak_requested\": %" PRIu64 ", \"peak_reserved\": %" PRIu64
               ", \"ratio\": %.4f, \"operations\": %" PRIu64 "}\n",
               stats.peak_requested_bytes, stats.peak_reserved_bytes, ratio, recorded.count);
    else
        printf("peak_requested\t%" PRIu64 "\npeak_reserved\t%" PRIu64
               "\nratio\t%.4f\noperations\t%" PRIu64 "\n",
               stats.peak_requested_bytes, stats.peak_reserved_bytes, ratio, recorded.count);
    session_close(&work);
    free(recorded.steps);
}
