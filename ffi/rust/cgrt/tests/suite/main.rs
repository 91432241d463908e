//! Every test runs on the CPU backend, and on CUDA where there is a GPU. `CGRT_REQUIRE_GPU=1` makes
//! a missing GPU a failure.

mod contexts;
mod deadlocks;
mod files;
mod futures;
mod graphs;
mod index;
mod io;
mod kernels;
mod memory;
mod memory_example;
mod model;
mod ordering;
mod own_kernels;
mod pressure;
mod retrieval;
mod service;
mod support;
mod waiting;
mod whole_query;
