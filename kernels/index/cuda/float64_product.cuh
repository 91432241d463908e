// A product in float64 on the tensor cores, and how close it comes to the sum that defines a key.
#ifndef CG_KERNELS_INDEX_CUDA_FLOAT64_PRODUCT_CUH
#define CG_KERNELS_INDEX_CUDA_FLOAT64_PRODUCT_CUH

#include "index/cuda/storage.cuh"

namespace cgrt
{

// Lane 4 g + t gives column t of rows g and g + 8 and of query g, and gets queries 2 t and 2 t + 1.
DEVICE_INLINE void mma_f64(double (&low)[2], double (&high)[2], double low_row, double high_row,
                           double query)
{
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+d"(low[0]), "+d"(low[1]), "+d"(high[0]), "+d"(high[1])
        : "d"(low_row), "d"(high_row), "d"(query));
#else
    const auto eight_rows = [&](double(&sums)[2], double row) {
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[0]), "+d"(sums[1])
            : "d"(row), "d"(query));
    };
    eight_rows(low, low_row);
    eight_rows(high, high_row);
#endif
}

// The same for two columns.
DEVICE_INLINE void mma_f64(double (&low)[2], double (&high)[2], double2 low_row, double2 high_row,
                           double2 query)
{
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+d"(low[0]), "+d"(low[1]), "+d"(high[0]), "+d"(high[1])
        : "d"(low_row.x), "d"(high_row.x), "d"(low_row.y), "d"(high_row.y), "d"(query.x),
          "d"(query.y));
#else
    mma_f64(low, high, low_row.x, high_row.x, query.x);
    mma_f64(low, high, low_row.y, high_row.y, query.y);
#endif
}

struct Length {
    double squares;
    // 0 for a vector of zeros.
    double inverse;

    Length() = default;

    DEVICE_INLINE explicit Length(double sum) : squares(sum), inverse(sum == 0 ? 0 : rsqrt(sum))
    {
    }
};

// The key that the defining order gives is within `error` of `value`.
struct Estimate {
    double value;
    double error;

    DEVICE_INLINE Estimate times(double weight) const
    {
        return {weight * value, weight * error};
    }

    DEVICE_INLINE float lowest() const
    {
        return static_cast<float>(value - error);
    }

    DEVICE_INLINE float highest() const
    {
        return static_cast<float>(value + error);
    }
};

// Each order rounds a term at most `dim` times, and a sum of parts adds 32 more. This allows for
// twice as many.
DEVICE_INLINE Estimate estimate(const cg_space_shape &shape, double dot, Length query, Length row)
{
    const double error = (shape.dim + 32) * 0x1p-51;
    if (shape.metric == CG_L2)
        return {2 * dot - (query.squares + row.squares), 2 * error * (query.squares + row.squares)};
    const double inverses = query.inverse * row.inverse;
    if (shape.metric == CG_COSINE)
        return {dot * inverses, inverses == 0 ? 0 : error};
    return {dot, error * query.squares * row.squares * inverses};
}

} // namespace cgrt

#endif
