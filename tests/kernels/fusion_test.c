#include "support/driver.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double TOLERANCE = 1e-5;
static const uint64_t USUAL_DIMS[] = {1024, 512, 512,  512, 768, 1536,
                                      768,  384, 1024, 768, 384, 128};

typedef struct problem {
    cgrt_fusion_desc desc;
    matrix input;
    matrix gates;
    matrix weights;
    matrix output;
} problem;

static uint64_t start_of(const cgrt_fusion_desc *desc, uint64_t stride, uint64_t expert)
{
    uint64_t start = 0;
    for (uint64_t m = 0; m < expert; m++)
        start += stride == CGRT_AUTO ? desc->expert_dims[m] : stride;
    return start;
}

// `padded` is 1 for the input, 2 for the weights, or 3 for both. All padding is NaN.
static problem problem_new(const rig *r, uint64_t batch, const uint64_t *dims, uint64_t experts,
                           uint64_t outputs, unsigned padded, layout shape)
{
    problem p;
    cgrt_fusion_desc *desc = &p.desc;
    cgrt_fusion_desc_init(desc, sizeof *desc);
    desc->batch = batch;
    desc->expert_count = experts;
    desc->expert_dims = dims;
    desc->output_dim = outputs;
    uint64_t widest = 0;
    for (uint64_t m = 0; m < experts; m++)
        widest = dims[m] > widest ? dims[m] : widest;
    desc->input_expert_stride = padded & 1 ? widest : CGRT_AUTO;
    desc->weight_expert_stride = padded & 2 ? widest + 1 : CGRT_AUTO;
    p.input = matrix_random(r, batch, start_of(desc, desc->input_expert_stride, experts), shape,
                            batch, 1, 1);
    p.gates = matrix_random(r, experts, outputs, shape, 2, 0, 2);
    p.weights = matrix_random(r, start_of(desc, desc->weight_expert_stride, experts), outputs,
                              shape, 3, 2, 0.02F);
    p.output = matrix_new(r, batch, outputs, shape);
    for (uint64_t m = 0; m < experts; m++) {
        for (uint64_t d = dims[m]; padded & 2 && d <= widest; d++)
            matrix_fill_row(&p.weights, m * (widest + 1) + d, NAN);
        for (uint64_t i = 0; padded & 1 && i < batch * (widest - dims[m]); i++)
            row_of(&p.input, i % batch)[m * widest + dims[m] + i / batch] = NAN;
    }
    matrix_push(&p.input);
    matrix_push(&p.weights);
    if (shape.padding) {
        desc->input_ld = p.input.ld;
        desc->gate_ld = desc->weight_ld = desc->output_ld = p.output.ld;
    }
    return p;
}

static void problem_free(problem *p)
{
    matrix_free(&p->input);
    matrix_free(&p->gates);
    matrix_free(&p->weights);
    matrix_free(&p->output);
}

static void fuse64(const problem *p, const double *shares, uint64_t row, double *want)
{
    const cgrt_fusion_desc *desc = &p->desc;
    memset(want, 0, desc->output_dim * sizeof *want);
    for (uint64_t m = 0; m < desc->expert_count; m++) {
        const float *x = row_of(&p->input, row) + start_of(desc, desc->input_expert_stride, m);
        uint64_t first = start_of(desc, desc->weight_expert_stride, m);
        for (uint64_t d = 0; d < desc->expert_dims[m]; d++)
            for (uint64_t o = 0; o < desc->output_dim; o++)
                want[o] +=
                    shares[m * desc->output_dim + o] * x[d] * row_of(&p->weights, first + d)[o];
    }
}

// Compares the output with float64, and spoils it for the next call.
static double output_error(problem *p)
{
    uint64_t outputs = p->desc.output_dim;
    double *shares = test_alloc(p->gates.rows * outputs, sizeof(double));
    double *want = test_alloc(outputs, sizeof(double));
    for (uint64_t o = 0; o < outputs; o++) {
        double sum = 0;
        for (uint64_t m = 0; m < p->gates.rows; m++)
            sum += shares[m * outputs + o] = exp((double)row_of(&p->gates, m)[o]);
        for (uint64_t m = 0; m < p->gates.rows; m++)
            shares[m * outputs + o] /= sum;
    }
    double error = matrix_pull(&p->output) ? 0 : INFINITY;
    for (uint64_t i = 0; i < p->desc.batch;
         i += sampling_step(p->desc.batch, 2 + 8000000 / (p->weights.rows * outputs))) {
        fuse64(p, shares, i, want);
        error = fmax(error, row_error(row_of(&p->output, i), want, outputs));
        matrix_fill_row(&p->output, i, 12345);
    }
    matrix_push(&p->output);
    free(shares);
    free(want);
    return error;
}

static cgrt_fusion *handle_for(const problem *p)
{
    cgrt_fusion *handle = NULL;
    MUST(cgrt_fusion_create(p->input.r->stream, &p->desc, p->gates.device, p->weights.device,
                            &handle));
    return handle;
}

static double handle_error(problem *p, cgrt_fusion *handle)
{
    MUST(cgrt_fusion_run(handle, p->input.r->stream, &p->desc, p->input.device, p->output.device));
    return output_error(p);
}

// Through the one-shot call and through a handle. Consumes the problem.
static double error_of(problem p)
{
    MUST(cgrt_fusion_compute(p.input.r->stream, &p.desc, p.input.device, p.gates.device,
                             p.weights.device, p.output.device));
    double one_shot = output_error(&p);
    cgrt_fusion *handle = handle_for(&p);
    double prepared = handle_error(&p, handle);
    cgrt_fusion_destroy(handle);
    if (!(one_shot <= TOLERANCE && prepared <= TOLERANCE))
        note("%d x %d x %d: errors %g and %g", (int)p.desc.batch, (int)p.weights.rows,
             (int)p.desc.output_dim, one_shot, prepared);
    problem_free(&p);
    return fmax(one_shot, prepared);
}

static void test_shapes(const rig *r)
{
    static const uint64_t dims[] = {17, 1, 0, 7, 1535, 64};
    static const uint64_t batches[] = {1, 4, 7, 9, 70, 249};
    static const uint64_t outputs[] = {1, 7, 130, 264, 33};
    static const layout shapes[] = {{0, 0}, {1, 0}, {0, 4}, {2, 1}, {3, 3}};
    static const char *const names[] = {"packed input and weights", "padded input",
                                        "padded weights", "both padded"};
    for (unsigned padded = 0; padded < COUNT(names); padded++) {
        double error = 0;
        for (size_t i = padded; i < padded + (is_quick() ? 3 : 12); i++)
            error = fmax(error,
                         error_of(problem_new(r, batches[i % COUNT(batches)], dims,
                                              COUNT(dims) - i % 4, outputs[i / 2 % COUNT(outputs)],
                                              padded, shapes[i % COUNT(shapes)])));
        ok(error <= TOLERANCE, "%s, at many sizes and offsets (%.1e)", names[padded], error);
    }
    uint64_t many[200];
    for (size_t m = 0; m < COUNT(many); m++)
        many[m] = m >= 64 && m < 128 ? 0 : 1 + m % 5;
    ok(error_of(problem_new(r, 10, many, COUNT(many), 50, 3, PACKED)) <= TOLERANCE &&
           error_of(problem_new(r, 3, dims, 1, 50, 0, PACKED)) <= TOLERANCE,
       "200 experts, and one");
}

static void test_awkward_values(const rig *r, uint64_t batch)
{
    static const uint64_t dims[] = {100, 60, 40};
    problem p = problem_new(r, batch, dims, COUNT(dims), 40, 0, PACKED);
    matrix_fill_row(&p.gates, 1, -INFINITY);
    row_of(&p.gates, 0)[3] = 500;
    matrix_scale_row(&p.input, 0, 1e30F);
    matrix_scale_row(&p.input, 1, 1e-30F);
    matrix_fill_row(&p.input, 2, 0);
    row_of(&p.input, 3)[7] = NAN;
    matrix_push(&p.gates);
    matrix_push(&p.input);
    ok(error_of(p) <= TOLERANCE, "%d rows: extreme gates, and huge, tiny, zero and NaN inputs",
       (int)batch);

    p = problem_new(r, batch, dims, COUNT(dims), 40, 0, PACKED);
    for (uint64_t d = 0; d < dims[0]; d++) {
        matrix_scale_row(&p.weights, d, 1e-6F);
        for (uint64_t i = 0; i < batch; i++)
            row_of(&p.input, i)[d] *= 1e6F;
    }
    matrix_push(&p.weights);
    matrix_push(&p.input);
    ok(error_of(p) <= TOLERANCE, "%d rows: an expert whose inputs are a million times the others'",
       (int)batch);
}

// Values of both signs cancel, so the outputs are small beside the terms. That, and outliers that
// meet tiny weights, is what corrections of only 8 bits would get wrong.
static void test_outlier_dimensions(const rig *r, uint64_t batch)
{
    static const uint64_t dims[] = {300, 212};
    static const float outliers[] = {1, 100, 1e4F};
    double error = 0;
    for (size_t o = 0; o < COUNT(outliers); o++) {
        problem p = problem_new(r, batch, dims, COUNT(dims), 40, 0, PACKED);
        matrix_free(&p.input);
        matrix_free(&p.weights);
        p.input = matrix_random(r, batch, 512, PACKED, 4, 0, 1);
        p.weights = matrix_random(r, 512, 40, PACKED, 5, 0, 1);
        for (uint64_t d = 7; d < p.weights.rows; d += 64) {
            matrix_scale_row(&p.weights, d, 1 / outliers[o]);
            for (uint64_t i = 0; i < batch; i++)
                row_of(&p.input, i)[d] *= outliers[o];
        }
        matrix_push(&p.weights);
        matrix_push(&p.input);
        error = fmax(error, error_of(p));
    }
    ok(error <= TOLERANCE, "%d rows: zero-mean values with outlier dimensions (%.1e)", (int)batch,
       error);
}

// A huge input meets weights of 0, a huge weight meets inputs of 0, or both. One row is all zeros.
static void test_idle_outliers(const rig *r, uint64_t batch)
{
    static const uint64_t dims[][2] = {{300, 212}, {7001, 30}, {40, 3}};
    static const float outliers[] = {1e7F, 1e10F, 1e12F, 1e30F};
    double error = 0;
    for (uint64_t i = 0; i < COUNT(dims) * COUNT(outliers); i++) {
        problem p = problem_new(r, batch, dims[i % 3], 2, i % 2 ? 40 : 133, 0, PACKED);
        const uint64_t last = p.weights.rows - 1;
        const uint64_t which = 1 + (i + i / 3) % 3;
        matrix_fill_row(&p.weights, 5, 0);
        for (uint64_t row = 0; row < batch; row++) {
            row_of(&p.input, row)[5] = which & 1 && row % 3 == 0 ? outliers[i / 3] : 1;
            row_of(&p.input, row)[last] = 0;
        }
        if (which & 2)
            row_of(&p.weights, last)[p.weights.columns - 1] = outliers[i / 3];
        matrix_fill_row(&p.input, 2, 0);
        matrix_push(&p.weights);
        matrix_push(&p.input);
        error = fmax(error, error_of(p));
    }
    ok(error <= TOLERANCE, "%d rows: huge values that add nothing (%.1e)", (int)batch, error);
}

// After the first, each term or run of terms is just too small to change an fp32 sum.
static void test_faint_tails(const rig *r, uint64_t batch)
{
    static const uint64_t dims[] = {30000};
    double error = 0;
    for (uint64_t lowest = 0; lowest < 40; lowest += batch) {
        problem p = problem_new(r, batch, dims, 1, 4, 0, PACKED);
        for (uint64_t d = 0; d < dims[0]; d++)
            matrix_fill_row(&p.weights, d, d ? 0x1p-12F : 1);
        for (uint64_t i = 0; i < batch; i++) {
            matrix_fill_row(&p.input, i, exp2f((float)(lowest + i) / 4 - 21.1F));
            row_of(&p.input, i)[0] = 1;
        }
        matrix_push(&p.weights);
        matrix_push(&p.input);
        error = fmax(error, error_of(p));
    }
    ok(error <= TOLERANCE, "%d rows: a 1 and then many faint values (%.1e)", (int)batch, error);
}

static void test_updates(const rig *r, uint64_t batch)
{
    static const uint64_t dims[] = {300, 20, 500};
    problem p = problem_new(r, batch, dims, COUNT(dims), 96, 2, PACKED);
    cgrt_fusion *handle = handle_for(&p);
    matrix_scale_row(&p.gates, 0, -3);
    matrix_push(&p.gates);
    MUST(cgrt_fusion_update(handle, r->stream, &p.desc, p.gates.device, NULL));
    double error = handle_error(&p, handle);
    matrix_scale_row(&p.weights, 501, 50);
    matrix_push(&p.weights);
    MUST(cgrt_fusion_update(handle, r->stream, &p.desc, NULL, p.weights.device));
    ok(fmax(error, handle_error(&p, handle)) <= TOLERANCE,
       "%d rows: gates and weights can each be updated alone", (int)batch);

    if (r->gpu)
        capture_begin(r->stream);
    else
        delay(r->stream, 20000);
    MUST(cgrt_fusion_run(handle, r->stream, &p.desc, p.input.device, p.output.device));
    void *graph = r->gpu ? capture_end(r->stream) : NULL;
    cgrt_fusion_destroy(handle);
    MUST(cgrt_context_trim(r->context));
    if (graph)
        graph_run(graph, r->stream);
    ok(output_error(&p) <= TOLERANCE, "%d rows: a %s run outlives its handle", (int)batch,
       graph ? "captured" : "queued");
    if (graph)
        CU(cuGraphExecDestroy(graph));
    problem_free(&p);
}

static void test_large(const rig *r)
{
    // The scales grow along the rows, and the last output has a huge weight that meets zeros.
    static const uint64_t long_dims[] = {8999, 1};
    problem rising = problem_new(r, r->gpu ? 1024 : 40, long_dims, 2, 1536, 0, PACKED);
    for (uint64_t i = 0; i < rising.input.rows; i++)
        for (uint64_t d = 0; d < rising.input.columns; d++)
            row_of(&rising.input, i)[d] *= d == 8999 ? 0 : exp2f((float)d / 3000);
    row_of(&rising.weights, 8999)[1535] = 1e15F;
    matrix_push(&rising.input);
    matrix_push(&rising.weights);
    ok(error_of(rising) <= TOLERANCE, "a large batch of long, rising rows beside a huge weight");
    static const uint64_t batches[] = {1, 64, 29, 300, 381};
    for (size_t b = 0; b < COUNT(batches); b++) {
        const double usual = error_of(problem_new(r, batches[b], USUAL_DIMS, COUNT(USUAL_DIMS),
                                                  1536, b == 1 ? 3 : 0, PACKED));
        ok(usual <= TOLERANCE, "the usual 12 experts at batch %d (%.1e)", (int)batches[b], usual);
    }
    static const uint64_t narrow[] = {3, 6};
    static const uint64_t wide[] = {500000, 400001};
    ok(error_of(problem_new(r, 66000, narrow, COUNT(narrow), 5, 1, PACKED)) <= TOLERANCE,
       "66,000 rows");
    ok(error_of(problem_new(r, 1, narrow, COUNT(narrow), 25013, 0, PACKED)) <= TOLERANCE &&
           error_of(problem_new(r, 3, USUAL_DIMS + 11, 1, 25013, 0, PACKED)) <= TOLERANCE,
       "25,013 outputs of a few values each");
    static const uint64_t small[] = {384, 384, 384, 384};
    double error = 0;
    for (uint64_t i = 0; i < 8; i++)
        error = fmax(error, error_of(problem_new(r, 64 - 7 * i, small, 1 + (i + 3) % 4,
                                                 768 - 99 * i, 0, PACKED)));
    ok(error <= TOLERANCE, "products about as large as one launch takes (%.1e)", error);
    ok(error_of(problem_new(r, 35, wide, COUNT(wide), 35, 0, PACKED)) <= TOLERANCE &&
           scratch_stats(r).peak_reserved_bytes < 512 * MIB,
       "input and weights larger than a scratch block");
}

static void test_refusals(const rig *r)
{
    static const uint64_t dims[] = {4, 8};
    static const uint64_t swapped[] = {8, 4};
    problem p = problem_new(r, 2, dims, COUNT(dims), 4, 0, PACKED);
    cgrt_fusion *handle = handle_for(&p);
    cgrt_fusion_desc desc;
#define REFUSES(change, text) \
    (desc = p.desc, (change), \
     is_invalid(cgrt_fusion_run(handle, r->stream, &desc, p.input.device, p.output.device), text))
    ok(REFUSES(desc.expert_count = 0, "expert_count is 0") &&
           REFUSES(desc.expert_dims = NULL, "expert_dims"),
       "no experts are refused");
    ok(REFUSES(desc.input_expert_stride = 7, "widest expert's 8"),
       "so is a stride narrower than an expert");
    ok(REFUSES(desc.expert_dims = swapped, "differs from the handle"),
       "so are experts that are not the handle's");
    desc = p.desc;
    desc.batch = 0;
    MUST(cgrt_fusion_run(handle, r->stream, &desc, NULL, p.output.device));
    ok(matrix_pull(&p.output) && isnan(p.output.host[0]), "refused and empty calls write nothing");
    cgrt_fusion_destroy(handle);
    problem_free(&p);
}

static void run(rig *r)
{
    test_shapes(r);
    for (uint64_t batch = 4; batch <= 40; batch *= 10) {
        test_awkward_values(r, batch);
        test_outlier_dimensions(r, batch);
        test_idle_outliers(r, batch);
        // cuBLAS makes one long fp32 sum.
        if (path_of(r, batch) != CGRT_KERNEL_PATH_LIBRARY)
            test_faint_tails(r, batch);
        test_updates(r, batch);
    }
    // So many rows stay raw, and the weights are split in their place.
    if (r->gpu)
        test_idle_outliers(r, 640);
    test_refusals(r);
    if (r->primary && !is_quick())
        test_large(r);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
