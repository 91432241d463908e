#include "support/driver.h"
#include "support/matrix.h"

#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct format {
    const char *name;
    cgrt_dtype dtype;
    int exponent_bits;
    int fraction_bits;
} format;

static const format FORMATS[] = {{"f32", CGRT_DTYPE_F32, 8, 23},
                                 {"f16", CGRT_DTYPE_F16, 5, 10},
                                 {"bf16", CGRT_DTYPE_BF16, 8, 7}};

typedef struct array {
    const format *type;
    uint64_t ld;
    uint64_t bytes;
    void *host;
    void *device;
} array;

static double value_at(const array *a, uint64_t row, uint64_t column)
{
    const format *type = a->type;
    uint64_t i = row * a->ld + column;
    uint32_t bits =
        type->dtype == CGRT_DTYPE_F32 ? ((uint32_t *)a->host)[i] : ((uint16_t *)a->host)[i];
    int bias = (1 << (type->exponent_bits - 1)) - 1;
    int exponent = (int)(bits >> type->fraction_bits) & (2 * bias + 1);
    double fraction = ldexp(bits & ((1U << type->fraction_bits) - 1), -type->fraction_bits);
    double magnitude = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
    return bits >> (type->exponent_bits + type->fraction_bits) ? -magnitude : magnitude;
}

// Random bit patterns with magnitudes from 1/4 to 4.
static array array_random(const rig *r, const format *type, uint64_t rows, uint64_t ld,
                          uint64_t seed)
{
    array a = {type, ld, (rows * ld + 1) * (type->dtype == CGRT_DTYPE_F32 ? 4 : 2), NULL, NULL};
    a.host = test_alloc(a.bytes, 1);
    for (uint64_t i = 0; i < rows * ld; i++) {
        uint64_t random = random_next(&seed);
        uint32_t exponent = (1U << (type->exponent_bits - 1)) - 3 + (random >> 40 & 3);
        uint32_t bits = ((uint32_t)(random >> 63) << type->exponent_bits | exponent)
                            << type->fraction_bits |
                        (random & ((1U << type->fraction_bits) - 1));
        if (type->dtype == CGRT_DTYPE_F32)
            ((uint32_t *)a.host)[i] = bits;
        else
            ((uint16_t *)a.host)[i] = (uint16_t)bits;
    }
    a.device = take(r->pool, r->stream, a.bytes);
    MUST(cgrt_memory_copy(r->stream, a.device, a.host, a.bytes));
    return a;
}

static void array_free(const rig *r, array *a)
{
    MUST(cgrt_pool_free(r->pool, r->stream, a->device));
    free(a->host);
}

static double tolerance(const format *type)
{
    return fmax(1e-5, ldexp(1, -type->fraction_bits));
}

static cgrt_gemm_desc describe_gemm(uint64_t m, uint64_t n, uint64_t k)
{
    cgrt_gemm_desc desc;
    cgrt_gemm_desc_init(&desc, sizeof desc);
    desc.m = m;
    desc.n = n;
    desc.k = k;
    return desc;
}

static double gemm_error(const rig *r, const format *type, uint64_t k, cgrt_gemm_flags flags,
                         double beta)
{
    cgrt_gemm_desc desc = describe_gemm(37, 141, k);
    bool a_turned = flags & CGRT_GEMM_TRANSPOSE_A;
    bool b_turned = flags & CGRT_GEMM_TRANSPOSE_B;
    array a =
        array_random(r, type, a_turned ? k : desc.m, desc.a_ld = (a_turned ? desc.m : k) + 3, 1);
    array b =
        array_random(r, type, b_turned ? desc.n : k, desc.b_ld = (b_turned ? k : desc.n) + 1, 2);
    array c = array_random(r, type, desc.m, desc.c_ld = desc.n + 2, 3);
    array before = array_random(r, type, desc.m, desc.c_ld, 3);
    desc.dtype = type->dtype;
    desc.flags = flags;
    desc.alpha = -0.5;
    desc.beta = beta;
    MUST(cgrt_gemm_compute(r->stream, &desc, a.device, b.device, c.device));
    MUST(cgrt_memory_copy(r->stream, c.host, c.device, c.bytes));
    double error = 0;
    for (uint64_t i = 0; i < desc.m; i += 4) {
        for (uint64_t j = 0; j < desc.c_ld; j++) {
            double want = value_at(&before, i, j) * (j < desc.n ? beta : 1);
            for (uint64_t d = 0; d < k && j < desc.n; d++)
                want += desc.alpha * (a_turned ? value_at(&a, d, i) : value_at(&a, i, d)) *
                        (b_turned ? value_at(&b, j, d) : value_at(&b, d, j));
            error = worse(error, value_at(&c, i, j), want, 8 + 4 * sqrt((double)k));
        }
    }
    array_free(r, &a);
    array_free(r, &b);
    array_free(r, &c);
    array_free(r, &before);
    return error;
}

static double softmax_error(const rig *r, const format *type, uint64_t columns, uint64_t padding,
                            bool in_place)
{
    cgrt_softmax_desc desc;
    cgrt_softmax_desc_init(&desc, sizeof desc);
    desc.rows = 5;
    desc.columns = columns;
    desc.dtype = type->dtype;
    array input = array_random(r, type, desc.rows, desc.input_ld = columns + padding, 4);
    array output = array_random(r, type, desc.rows,
                                desc.output_ld = columns + padding * (in_place ? 1 : 2), 4);
    array before = array_random(r, type, desc.rows, desc.output_ld, 4);
    MUST(cgrt_softmax_compute(r->stream, &desc, in_place ? output.device : input.device,
                              output.device));
    MUST(cgrt_memory_copy(r->stream, output.host, output.device, output.bytes));
    double error = 0;
    for (uint64_t i = 0; i < desc.rows; i++) {
        double sum = 0;
        for (uint64_t j = 0; j < columns; j++)
            sum += exp(value_at(&input, i, j));
        for (uint64_t j = 0; j < output.ld; j++)
            error = worse(error, value_at(&output, i, j),
                          j < columns ? exp(value_at(&input, i, j)) / sum : value_at(&before, i, j),
                          fmin(1, exp(4) / sum));
    }
    array_free(r, &input);
    array_free(r, &output);
    array_free(r, &before);
    return error;
}

// Each few thousand of the rest are just too faint to change an fp32 sum that holds the first.
static void test_long_softmax(const rig *r)
{
    matrix row = matrix_new(r, 1, 4000000, PACKED);
    matrix_fill_row(&row, 0, -25.03F);
    row.host[0] = 0;
    matrix_push(&row);
    cgrt_softmax_desc desc;
    cgrt_softmax_desc_init(&desc, sizeof desc);
    desc.rows = 1;
    desc.columns = row.columns;
    MUST(cgrt_softmax_compute(r->stream, &desc, row.device, row.device));
    const double want = 1 / (1 + (double)(row.columns - 1) * exp((double)-25.03F));
    const double error = matrix_pull(&row) ? fabs(row.host[0] - want) : NAN;
    ok(error <= 1e-5, "a softmax of one value and 4,000,000 faint ones (%.1e)", error);
    matrix_free(&row);
}

static void test_full_precision(const rig *r)
{
    enum { SIZE = 256 };
    matrix a = matrix_random(r, SIZE, SIZE, PACKED, 1, 0, 0);
    matrix b = matrix_random(r, SIZE, SIZE, PACKED, 1, 0, 0);
    matrix c = matrix_new(r, SIZE, SIZE, PACKED);
    a.host[0] = 1024.5F;
    b.host[0] = 1;
    matrix_push(&a);
    matrix_push(&b);
    cgrt_gemm_desc desc = describe_gemm(SIZE, SIZE, SIZE);
    MUST(cgrt_gemm_compute(r->stream, &desc, a.device, b.device, c.device));
    ok(matrix_pull(&c) && c.host[0] == 1024.5F && c.host[1] == 0,
       "1024.5 times 1 is 1024.5, and beta 0 ignores a NaN in C");
    desc.dtype = CGRT_DTYPE_F8_E4M3;
    cgrt_softmax_desc softmax;
    cgrt_softmax_desc_init(&softmax, sizeof softmax);
    softmax.dtype = CGRT_DTYPE_F8_E4M3;
    ok(fails_with(cgrt_gemm_compute(r->stream, &desc, a.device, b.device, c.device),
                  CGRT_ERROR_UNSUPPORTED, "FP8") &&
           fails_with(cgrt_softmax_compute(r->stream, &softmax, a.device, c.device),
                      CGRT_ERROR_UNSUPPORTED, "FP8"),
       "FP8 is unsupported");
    matrix_free(&a);
    matrix_free(&b);
    matrix_free(&c);
}

static bool is_bound(void *handle, const char *library, const char *getter, cgrt_stream *stream)
{
    void *address = dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), getter);
    int (*get_stream)(void *, void **) = NULL;
    memcpy(&get_stream, &address, sizeof address);
    void *bound = NULL;
    return get_stream && get_stream(handle, &bound) == 0 && bound == cgrt_stream_get_native(stream);
}

static void test_handles(const rig *r)
{
    void *handles[3] = {0};
    if (!r->gpu) {
        ok(fails_with(cgrt_stream_get_cublas(r->stream, handles), CGRT_ERROR_UNSUPPORTED,
                      "cuBLAS") &&
               fails_with(cgrt_stream_get_cudnn(r->stream, handles), CGRT_ERROR_UNSUPPORTED,
                          "cuDNN"),
           "there are no native handles");
        return;
    }
    MUST(cgrt_stream_get_cublas(r->stream, &handles[0]));
    MUST(cgrt_stream_get_cublas(r->stream, &handles[1]));
    MUST(cgrt_stream_get_cudnn(r->stream, &handles[2]));
    ok(handles[0] == handles[1] &&
           is_bound(handles[0], "libcublas.so.13", "cublasGetStream_v2", r->stream) &&
           is_bound(handles[2], "libcudnn.so.9", "cudnnGetStream", r->stream),
       "the native handles are stable and bound to their stream");
}

static bool has_libraries(const rig *r)
{
    void *handle = NULL;
    cgrt_error *error = r->gpu ? cgrt_stream_get_cublas(r->stream, &handle) : NULL;
    if (r->gpu && !error)
        error = cgrt_stream_get_cudnn(r->stream, &handle);
    if (error)
        skip_gpu("the suite", cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return !error;
}

// A small, deep product is summed in parts. Each part here is past fp16's range, but the whole is
// 0.
static void test_parts_are_summed_in_fp32(const rig *r)
{
    enum { SIDE = 16, DEPTH = 32768, SIXTY_FOUR = 0x5400, NEGATIVE = 0x8000 };
    const uint64_t values = (uint64_t)SIDE * DEPTH;
    uint16_t *a = take(r->pool, r->stream, values * sizeof *a);
    uint16_t *b = take(r->pool, r->stream, values * sizeof *b);
    void *c = take(r->pool, r->stream, sizeof(uint16_t[SIDE][SIDE]));
    MUST(cgrt_memory_fill32(r->stream, a, SIXTY_FOUR * 0x10001U, values / 2));
    MUST(cgrt_memory_fill32(r->stream, b, SIXTY_FOUR * 0x10001U, values / 4));
    MUST(cgrt_memory_fill32(r->stream, b + values / 2, (NEGATIVE | SIXTY_FOUR) * 0x10001U,
                            values / 4));
    MUST(cgrt_memory_fill(r->stream, c, 0xFF, sizeof(uint16_t[SIDE][SIDE])));
    cgrt_gemm_desc desc;
    cgrt_gemm_desc_init(&desc, sizeof desc);
    desc.m = desc.n = SIDE;
    desc.k = DEPTH;
    desc.dtype = CGRT_DTYPE_F16;
    MUST(cgrt_gemm_compute(r->stream, &desc, a, b, c));
    ok(holds_byte(r->stream, c, 0, sizeof(uint16_t[SIDE][SIDE])),
       "an f16 GEMM adds up its parts in fp32");
    MUST(cgrt_pool_free(r->pool, r->stream, a));
    MUST(cgrt_pool_free(r->pool, r->stream, b));
    MUST(cgrt_pool_free(r->pool, r->stream, c));
}

static void run(rig *r)
{
    if (!has_libraries(r))
        return;
    test_parts_are_summed_in_fp32(r);
    for (const format *type = FORMATS; type < FORMATS + COUNT(FORMATS); type++) {
        double error = gemm_error(r, type, 0, 0, 2);
        for (cgrt_gemm_flags flags = 0; flags < 4; flags++)
            error =
                fmax(error, gemm_error(r, type, flags % 2 ? 300 : 17, flags, flags % 3 ? 2 : 0));
        ok(error <= tolerance(type),
           "%s GEMM with each transposition, alpha, beta and padding (%.1e)", type->name, error);
        error = fmax(softmax_error(r, type, 1, 0, false),
                     fmax(softmax_error(r, type, 77, 3, false),
                          fmax(softmax_error(r, type, 5000, 0, false),
                               softmax_error(r, type, 1000, 8, true))));
        ok(error <= tolerance(type), "%s softmax, padded and in place too (%.1e)", type->name,
           error);
    }
    test_long_softmax(r);
    test_full_precision(r);
    test_handles(r);
}

int main(void)
{
    // Even a machine that is set up for TF32 must get fp32.
    setenv("NVIDIA_TF32_OVERRIDE", "1", 1);
    for_each_backend(run);
    return tap_done();
}
