#include "matrix.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD_FLOATS = 64 };
static const uint32_t GUARD_BITS = 0x7FC5A5A5;

static matrix make_on_host(const rig *r, uint64_t rows, uint64_t columns, layout shape)
{
    matrix m = {r, rows, columns, columns + shape.padding, NULL, NULL, GUARD_FLOATS + shape.offset,
                0};
    m.total = m.lead + rows * m.ld + GUARD_FLOATS;
    uint32_t *words = test_alloc(m.total, sizeof *words);
    for (uint64_t i = 0; i < m.total; i++)
        words[i] = GUARD_BITS;
    m.host = (float *)words + m.lead;
    m.device = (float *)take(r->pool, r->stream, m.total * sizeof(float)) + m.lead;
    return m;
}

matrix matrix_new(const rig *r, uint64_t rows, uint64_t columns, layout shape)
{
    matrix m = make_on_host(r, rows, columns, shape);
    matrix_push(&m);
    return m;
}

matrix matrix_random(const rig *r, uint64_t rows, uint64_t columns, layout shape, uint64_t seed,
                     float offset, float scale)
{
    matrix m = make_on_host(r, rows, columns, shape);
    for (uint64_t i = 0; i < rows; i++)
        for (uint64_t k = 0; k < columns; k++)
            row_of(&m, i)[k] = (random_normal(&seed) + offset) * scale;
    matrix_push(&m);
    return m;
}

bool matrix_ada002(const rig *r, const char *what, matrix *embeddings)
{
    enum { HEADER_BYTES = 128, ROWS = 101, COLUMNS = 1536 };
    const char *folder = getenv("CGRT_TEST_DATA");
    if (!folder || !*folder) {
        skip(what, "CGRT_TEST_DATA is not set");
        return false;
    }
    char path[4096];
    snprintf(path, sizeof path, "%s/embeddings/products_ada002.npy", folder);
    *embeddings = make_on_host(r, ROWS, COLUMNS, PACKED);
    FILE *file = fopen(path, "rb");
    bool read = file && fseek(file, HEADER_BYTES, SEEK_SET) == 0 &&
                fread(embeddings->host, sizeof(float) * COLUMNS, ROWS, file) == ROWS;
    if (file)
        fclose(file);
    if (read)
        matrix_push(embeddings);
    else
        matrix_free(embeddings);
    return read || ok(false, "%s can be read", path);
}

void matrix_free(matrix *m)
{
    MUST(cgrt_pool_free(m->r->pool, m->r->stream, m->device - m->lead));
    free(m->host - m->lead);
}

void matrix_push(const matrix *m)
{
    MUST(cgrt_memory_copy(m->r->stream, m->device - m->lead, m->host - m->lead,
                          m->total * sizeof(float)));
}

static bool is_guard(const float *begin, const float *end)
{
    for (const float *at = begin; at < end; at++) {
        uint32_t bits = 0;
        memcpy(&bits, at, sizeof bits);
        if (bits != GUARD_BITS)
            return false;
    }
    return true;
}

bool matrix_pull(const matrix *m)
{
    float *start = m->host - m->lead;
    MUST(cgrt_memory_copy(m->r->stream, start, m->device - m->lead, m->total * sizeof(float)));
    bool intact = is_guard(start, m->host) && is_guard(row_of(m, m->rows), start + m->total);
    for (uint64_t i = 0; i < m->rows; i++)
        intact &= is_guard(row_of(m, i) + m->columns, row_of(m, i + 1));
    if (!intact)
        note("something was written outside a matrix");
    return intact;
}

void matrix_fill_row(const matrix *m, uint64_t row, float value)
{
    for (uint64_t k = 0; k < m->columns; k++)
        row_of(m, row)[k] = value;
}

void matrix_scale_row(const matrix *m, uint64_t row, float factor)
{
    for (uint64_t k = 0; k < m->columns; k++)
        row_of(m, row)[k] *= factor;
}

double dot64(const float *a, const float *b, uint64_t count)
{
    double sums[4] = {0};
    uint64_t k = 0;
    for (; k + 4 <= count; k += 4)
        for (uint64_t i = 0; i < 4; i++)
            sums[i] += (double)a[k + i] * b[k + i];
    for (; k < count; k++)
        sums[0] += (double)a[k] * b[k];
    return sums[0] + sums[1] + sums[2] + sums[3];
}

double worse(double so_far, double got, double want, double scale)
{
    if (isnan(got) || isnan(want))
        return isnan(got) && isnan(want) ? so_far : INFINITY;
    double error = got == want ? 0 : fabs(got - want) / scale;
    return error <= so_far ? so_far : error;
}

double row_error(const float *got, const double *want, uint64_t count)
{
    double largest = 0;
    double error = 0;
    for (uint64_t k = 0; k < count; k++)
        largest = fmax(largest, fabs(want[k]));
    for (uint64_t k = 0; k < count; k++)
        error = worse(error, got[k], want[k], largest);
    return error;
}
