// Searching and scoring rows that the device cannot read. Both wait for the queue.
#ifndef CG_BACKEND_CUDA_SEARCH_PAGEABLE_H
#define CG_BACKEND_CUDA_SEARCH_PAGEABLE_H

#include "backend/cuda/cuda_backend.h"

cgrt_error *cg_search_pageable(cg_queue *queue, cgrt_kernel_path path, const cg_search *job,
                               cg_scratch *scratch);
cgrt_error *cg_score_pageable(cg_queue *queue, const cg_score *job, cg_scratch *scratch);

#endif
