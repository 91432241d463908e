// What Python is too slow to time: enqueueing, pools and copies. Each group named on the command
// line prints `name value` lines, beside its CUDA or PyTorch peer.
#include <c10/cuda/CUDACachingAllocator.h>
#include <cgrt/cgrt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

namespace
{

constexpr uint64_t DIM = 1536;
constexpr uint64_t MIB = 1 << 20;

cgrt_context *context;
cgrt_stream *stream;

void check(cgrt_error *error)
{
    if (error) {
        fprintf(stderr, "%s\n", cgrt_error_get_message(error));
        exit(1);
    }
}

void check(cudaError_t status)
{
    check(cgrt_error_from_cuda(status, "the peer"));
}

// The median over rounds of the host's time for one call; the device catches up between rounds.
template <typename Call> double median_us(int rounds, int calls, Call call)
{
    std::vector<double> times;
    for (int round = 0; round <= rounds; round++) {
        const auto begun = std::chrono::steady_clock::now();
        for (int i = 0; i < calls; i++)
            call();
        const std::chrono::duration<double, std::micro> taken =
            std::chrono::steady_clock::now() - begun;
        if (round > 0)
            times.push_back(taken.count() / calls);
        check(cudaDeviceSynchronize());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

void report(const char *name, double value)
{
    printf("%s %.6g\n", name, value);
}

cgrt_pool *make_pool(cgrt_memory_kind kind, cgrt_pool_strategy strategy)
{
    cgrt_pool_config config;
    cgrt_pool_config_init(&config, sizeof config);
    config.kind = kind;
    config.strategy = strategy;
    cgrt_pool *pool = nullptr;
    check(cgrt_pool_create(context, &config, &pool));
    return pool;
}

void *take(cgrt_pool *pool, uint64_t bytes)
{
    void *block = nullptr;
    check(cgrt_pool_alloc(pool, stream, bytes, &block));
    return block;
}

__global__ void empty()
{
}

// On memory and a stream of the caller's, which cost the most to check.
void time_enqueues()
{
    const uint64_t dims[] = {1024, 512, 512, 512, 768, 1536, 768, 384, 1024, 768, 384, 128};
    float *data = nullptr;
    float *out = nullptr;
    cudaStream_t native = nullptr;
    cgrt_stream *borrowed = nullptr;
    check(cudaMalloc(&data, 64 * MIB));
    check(cudaMalloc(&out, MIB));
    check(cudaMemset(data, 0x3C, 64 * MIB));
    check(cudaStreamCreateWithFlags(&native, cudaStreamNonBlocking));
    check(cudaDeviceSynchronize());
    check(cgrt_stream_borrow(context, native, &borrowed));
    cgrt_similarity_desc similarity;
    cgrt_similarity_desc_init(&similarity, sizeof similarity);
    cgrt_hopfield_desc hopfield;
    cgrt_hopfield_desc_init(&hopfield, sizeof hopfield);
    cgrt_fusion_desc fusion;
    cgrt_fusion_desc_init(&fusion, sizeof fusion);
    similarity.query_count = hopfield.query_count = fusion.batch = 1;
    similarity.corpus_count = hopfield.pattern_count = 1000;
    similarity.dim = hopfield.dim = fusion.output_dim = DIM;
    fusion.expert_count = std::size(dims);
    fusion.expert_dims = dims;
    cgrt_fusion *handle = nullptr;
    check(cgrt_fusion_create(borrowed, &fusion, data, data, &handle));

    report("empty_launch", median_us(21, 200, [&] { empty<<<1, 32, 0, native>>>(); }));
    report("similarity", median_us(21, 200, [&] {
               check(cgrt_similarity_compute(borrowed, &similarity, data, data, data, data, out));
           }));
    report("hopfield", median_us(21, 200, [&] {
               check(cgrt_hopfield_compute(borrowed, &hopfield, data, data, out, nullptr, nullptr));
           }));
    report("fuse", median_us(21, 200, [&] {
               check(cgrt_fusion_run(handle, borrowed, &fusion, data, out));
           }));
}

double pair_us(cgrt_pool *pool)
{
    uint64_t turn = 0;
    return median_us(11, 20000,
                     [&] { check(cgrt_pool_free(pool, stream, take(pool, 4096 << turn++ % 9))); });
}

void time_pools()
{
    cgrt_pool *pool = make_pool(CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT);
    const double without_holes = pair_us(pool);
    std::vector<void *> blocks;
    for (uint64_t i = 0; i < 2 * 65536; i++)
        blocks.push_back(take(pool, 256 * (1 + i / 2 % 64)));
    for (size_t i = 0; i < blocks.size(); i += 2)
        check(cgrt_pool_free(pool, stream, blocks[i]));
    report("pair", without_holes);
    report("pair_with_holes", pair_us(pool));
    report("driver_pair", pair_us(make_pool(CGRT_MEMORY_DEVICE, CGRT_POOL_DRIVER)));
    const auto native = static_cast<cudaStream_t>(cgrt_stream_get_native(stream));
    report("pair_on_exposed_stream", pair_us(make_pool(CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT)));

    uint64_t turn = 0;
    report("cuda_pair", median_us(11, 20000, [&] {
               void *block = nullptr;
               check(cudaMallocAsync(&block, 4096 << turn++ % 9, native));
               check(cudaFreeAsync(block, native));
           }));
    namespace torch = c10::cuda::CUDACachingAllocator;
    torch::init(1);
    report("torch_pair", median_us(11, 20000, [&] {
               torch::raw_delete(torch::raw_alloc_with_stream(4096 << turn++ % 9, native));
           }));
}

void time_copy(const std::string &name, void *to, const void *from, uint64_t bytes, int peer_rounds)
{
    const auto native = static_cast<cudaStream_t>(cgrt_stream_get_native(stream));
    const double kilobytes = static_cast<double>(bytes) / 1e3;
    report(name.c_str(),
           kilobytes / median_us(7, 1, [&] { check(cgrt_memory_copy(stream, to, from, bytes)); }));
    report((name + "_peer").c_str(),
           kilobytes / median_us(peer_rounds, 1, [&] {
               check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native));
               check(cudaStreamSynchronize(native));
           }));
}

void time_copies()
{
    const uint64_t bytes = 2048 * MIB;
    void *device = take(make_pool(CGRT_MEMORY_DEVICE, CGRT_POOL_BEST_FIT), bytes);
    void *pinned = take(make_pool(CGRT_MEMORY_PINNED, CGRT_POOL_BEST_FIT), bytes / 4);
    time_copy("pinned_h2d", device, pinned, bytes / 4, 7);
    time_copy("pinned_d2h", pinned, device, bytes / 4, 7);
    std::vector<uint64_t> pageable(bytes / sizeof(uint64_t));
    for (size_t i = 0; i < pageable.size(); i++)
        pageable[i] = i;
    time_copy("pageable_h2d", device, pageable.data(), bytes, 1);
    time_copy("pageable_d2h", pageable.data(), device, bytes, 1);
    for (size_t i = 0; i < pageable.size(); i++)
        check(cgrt_error_from_cuda(pageable[i] == i ? cudaSuccess : cudaErrorUnknown,
                                   "the copied data"));
}

} // namespace

int main(int count, char **words)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CUDA;
    check(cgrt_context_create(&config, &context));
    check(cgrt_stream_get(context, CGRT_ROLE_EMBEDDING, &stream));
    for (const std::string &group : std::vector<std::string>(words + 1, words + count))
        (group == "enqueues" ? time_enqueues : (group == "pools" ? time_pools : time_copies))();
    return 0;
}
