//! Owning C handles, and preparing C structs.

use crate::background::clean_up_later;
use crate::callback::must_not_free;
use crate::error::check;
use crate::Result;
use cgrt_sys::*;
use std::ffi::CStr;
use std::fmt;
use std::mem::{size_of, zeroed};
use std::os::raw::c_char;
use std::ptr::null_mut;

/// No enumeration of the library has this value.
pub(crate) const UNKNOWN_VALUE: u32 = 0x7FFF_FFFE;

/// A C object that any threads may share.
pub(crate) trait Object: 'static {
    const DESTROY: unsafe extern "C" fn(*mut Self);
}

/// A C struct that starts with its size. All zeros is a valid one.
pub(crate) trait SizedStruct {
    const INIT: unsafe extern "C" fn(*mut Self, u64);
}

macro_rules! implement {
    ($name:ident::$function:ident $signature:ty; $($kind:ident => $value:ident,)*) => {
        $(impl $name for $kind {
            const $function: $signature = $value;
        })*
    };
}

implement!(Object::DESTROY unsafe extern "C" fn(*mut Self);
    cgrt_buffer => cgrt_buffer_destroy,
    cgrt_context => cgrt_context_destroy,
    cgrt_event => cgrt_event_destroy,
    cgrt_file => cgrt_file_destroy,
    cgrt_file_lock => cgrt_file_lock_destroy,
    cgrt_file_writer => cgrt_file_writer_destroy,
    cgrt_fusion => cgrt_fusion_destroy,
    cgrt_graph => cgrt_graph_destroy,
    cgrt_hits => cgrt_hits_destroy,
    cgrt_hopfield => cgrt_hopfield_destroy,
    cgrt_id_set => cgrt_id_set_destroy,
    cgrt_index => cgrt_index_destroy,
    cgrt_kernel => cgrt_kernel_destroy,
    cgrt_peer => cgrt_peer_destroy,
    cgrt_pool => cgrt_pool_destroy,
    cgrt_rdma => cgrt_rdma_destroy,
    cgrt_region => cgrt_region_destroy,
    cgrt_remote => cgrt_remote_destroy,
    cgrt_ring => cgrt_ring_destroy,
    cgrt_similarity => cgrt_similarity_destroy,
    cgrt_stream => cgrt_stream_destroy,
);

implement!(SizedStruct::INIT unsafe extern "C" fn(*mut Self, u64);
    cgrt_attribute_values => cgrt_attribute_values_init,
    cgrt_buffer_config => cgrt_buffer_config_init,
    cgrt_buffer_info => cgrt_buffer_info_init,
    cgrt_condition => cgrt_condition_init,
    cgrt_context_config => cgrt_context_config_init,
    cgrt_device_info => cgrt_device_info_init,
    cgrt_fusion_desc => cgrt_fusion_desc_init,
    cgrt_gemm_desc => cgrt_gemm_desc_init,
    cgrt_hits_info => cgrt_hits_info_init,
    cgrt_hopfield_desc => cgrt_hopfield_desc_init,
    cgrt_index_info => cgrt_index_info_init,
    cgrt_index_schema => cgrt_index_schema_init,
    cgrt_index_usage => cgrt_index_usage_init,
    cgrt_knn_desc => cgrt_knn_desc_init,
    cgrt_launch_desc => cgrt_launch_desc_init,
    cgrt_load_desc => cgrt_load_desc_init,
    cgrt_memory_info => cgrt_memory_info_init,
    cgrt_memory_usage => cgrt_memory_usage_init,
    cgrt_merge_desc => cgrt_merge_desc_init,
    cgrt_pool_config => cgrt_pool_config_init,
    cgrt_pool_stats => cgrt_pool_stats_init,
    cgrt_power_config => cgrt_power_config_init,
    cgrt_power_metrics => cgrt_power_metrics_init,
    cgrt_query_desc => cgrt_query_desc_init,
    cgrt_rdma_config => cgrt_rdma_config_init,
    cgrt_rdma_stats => cgrt_rdma_stats_init,
    cgrt_ring_config => cgrt_ring_config_init,
    cgrt_save_desc => cgrt_save_desc_init,
    cgrt_search_profile => cgrt_search_profile_init,
    cgrt_similarity_desc => cgrt_similarity_desc_init,
    cgrt_softmax_desc => cgrt_softmax_desc_init,
    cgrt_space_config => cgrt_space_config_init,
    cgrt_space_queries => cgrt_space_queries_init,
    cgrt_space_rows => cgrt_space_rows_init,
    cgrt_write_desc => cgrt_write_desc_init,
);

pub(crate) fn defaults<T: SizedStruct>() -> T {
    // SAFETY: zeros are valid, and the function writes only the size that it is given.
    unsafe {
        let mut value = zeroed();
        T::INIT(&mut value, size_of::<T>() as u64);
        value
    }
}

/// The output of a library call.
pub(crate) fn fetch<T: Default>(call: impl FnOnce(&mut T) -> *mut cgrt_error) -> Result<T> {
    let mut value = T::default();
    check(call(&mut value))?;
    Ok(value)
}

/// # Safety
/// The string must live for `'a`.
pub(crate) unsafe fn text<'a>(string: *const c_char) -> &'a str {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("?")
}

pub(crate) fn flag(wanted: bool, flag: u32) -> u32 {
    u32::from(wanted) * flag
}

pub(crate) struct Handle<T: Object>(*mut T);

// SAFETY: the headers let any thread use and destroy every `Object`.
unsafe impl<T: Object> Send for Handle<T> {}
// SAFETY: and let threads share one. The calls that are exceptions take `&mut self`.
unsafe impl<T: Object> Sync for Handle<T> {}

impl<T: Object> Handle<T> {
    /// `create` is the library call that writes a new handle.
    pub fn create(create: impl FnOnce(&mut *mut T) -> *mut cgrt_error) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw))?;
        Ok(Self(raw))
    }

    pub fn raw(&self) -> *mut T {
        self.0
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        if must_not_free() {
            let moved = Self(self.0);
            return clean_up_later(move || drop(moved));
        }
        // SAFETY: this owns it, and handles may go in any order.
        unsafe { T::DESTROY(self.0) }
    }
}

impl<T: Object> fmt::Debug for Handle<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[test]
fn a_value_from_a_newer_library_is_unknown_and_is_refused_on_the_way_back() {
    use crate::*;
    assert_eq!(Metric::from_raw(CGRT_METRIC_L2), Metric::L2);
    assert_eq!(Metric::from_raw(77), Metric::Unknown);
    assert_eq!(Dtype::from_raw(77), Dtype::Unknown);
    assert_eq!(KernelPath::from_raw(77), KernelPath::Unknown);
    let context = Context::new().unwrap();
    assert!(Index::new(&context, 1, Metric::Unknown).is_err());
    let schema = Schema::default().space(Space::new("", 1).storage(Dtype::Unknown));
    assert!(Index::with_schema(&context, &schema).is_err());
    assert!(Context::with_config(&ContextConfig::default().backend(Backend::Unknown)).is_err());
    assert!(Pool::with_config(&context, &PoolConfig::default().mode(PoolMode::Unknown)).is_err());
    assert!(context.set_power_state(PowerState::Unknown).is_err());
}
