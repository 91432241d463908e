/* The whole public API. Its conventions are in base.h. */
#ifndef CGRT_CGRT_H
#define CGRT_CGRT_H

#include <cgrt/base.h>
#include <cgrt/buffer.h>
#include <cgrt/context.h>
#include <cgrt/device.h>
#include <cgrt/error.h>
#include <cgrt/file_lock.h>
#include <cgrt/file_writer.h>
#include <cgrt/fusion.h>
#include <cgrt/graph.h>
#include <cgrt/hopfield.h>
#include <cgrt/index.h>
#include <cgrt/index_file.h>
#include <cgrt/index_rows.h>
#include <cgrt/index_schema.h>
#include <cgrt/kernel.h>
#include <cgrt/knn.h>
#include <cgrt/log.h>
#include <cgrt/memory.h>
#include <cgrt/pool.h>
#include <cgrt/power.h>
#include <cgrt/primitives.h>
#include <cgrt/rdma.h>
#include <cgrt/ring.h>
#include <cgrt/search.h>
#include <cgrt/similarity.h>
#include <cgrt/stream.h>

#endif
