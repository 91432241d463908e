// The GPU's part in storing an index's rows.
#include "backend/column_ops.h"
#include "backend/cuda/cuda_backend.h"

static cgrt_error *map_piece(cg_backend *backend, uint64_t address, uint64_t bytes)
{
    const CUmemAllocationProp properties = cg_page_properties(backend);
    const CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle piece = 0;
    CG_TRY(CG_CUDA(cg_cu.cuMemCreate(&piece, bytes, &properties, 0), "allocating device memory"));
    CUresult status = cg_cu.cuMemMap(address, bytes, 0, piece, 0);
    cg_cu.cuMemRelease(piece); // the mapping keeps it
    if (status == CUDA_SUCCESS) {
        status = cg_cu.cuMemSetAccess(address, bytes, &access, 1);
        if (status != CUDA_SUCCESS)
            cg_cu.cuMemUnmap(address, bytes);
    }
    return CG_CUDA(status, "mapping device memory");
}

static cgrt_error *upload(cg_backend *backend, void *device, const void *host, uint64_t bytes)
{
    cudaStream_t stream = ((cg_cuda_backend *)backend)->own_stream;
    CG_TRY(CG_CUDA(cudaMemcpyAsync(device, host, bytes, cudaMemcpyDefault, stream), "copying"));
    return CG_CUDA(cudaStreamSynchronize(stream), "copying");
}

const cg_column_ops cg_cuda_column_ops = {map_piece, upload};
