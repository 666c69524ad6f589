//! The functions of `bridge/`.

use std::ffi::{c_char, c_int};
use torch_sys::C_tensor;

#[repr(C)]
pub(super) struct Raw {
    _opaque: [u8; 0],
}

/// A bridge function that checks its request, and returns null if it fails.
pub(super) type Checked = unsafe extern "C" fn(*const Raw) -> *mut Raw;

unsafe extern "C" {
    pub(super) fn tp_last_error() -> *const c_char;
    pub(super) fn tp_version() -> *const c_char;
    pub(super) fn tp_load_cuda() -> bool;
    pub(super) fn tp_load_cuda_only_on_request();

    pub(super) fn tp_none() -> *mut Raw;
    pub(super) fn tp_bool(value: bool) -> *mut Raw;
    pub(super) fn tp_int(value: i64) -> *mut Raw;
    pub(super) fn tp_float(value: f64) -> *mut Raw;
    pub(super) fn tp_string(bytes: *const u8, size: usize) -> *mut Raw;
    pub(super) fn tp_tensor(tensor: *const C_tensor) -> *mut Raw;
    pub(super) fn tp_tuple(items: *const *const Raw, count: usize) -> *mut Raw;
    pub(super) fn tp_clone(value: *const Raw) -> *mut Raw;
    pub(super) fn tp_free(value: *mut Raw);

    pub(super) fn tp_tag(value: *const Raw) -> c_int;
    pub(super) fn tp_as_bool(value: *const Raw) -> bool;
    pub(super) fn tp_as_int(value: *const Raw) -> i64;
    pub(super) fn tp_as_float(value: *const Raw) -> f64;
    pub(super) fn tp_as_string(value: *const Raw, size: *mut usize) -> *const u8;
    pub(super) fn tp_as_tensor(value: *const Raw) -> *mut C_tensor;
    pub(super) fn tp_tuple_size(value: *const Raw) -> usize;
    pub(super) fn tp_tuple_item(value: *const Raw, index: usize) -> *mut Raw;

    pub(super) fn tp_allow_tf32(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_device(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_device_name(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_type_of(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_items(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_container(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_find_operator(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_call_operator(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_load(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_signatures(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_attribute(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_set_attribute(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_copy_module(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_call_method(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_load_library(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_read_methods(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_build(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_initialize(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_save(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_own_storage(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_storage_bytes(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_move_storage(request: *const Raw) -> *mut Raw;
    pub(super) fn tp_expanding_linear(request: *const Raw) -> *mut Raw;
}
