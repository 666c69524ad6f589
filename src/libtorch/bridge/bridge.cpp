// The C interface to the parts of libtorch that tch does not wrap.
//
// Everything crosses as an IValue on the heap; records are tuples, whose layouts are given where
// they are built. A call that fails returns null and leaves its message in tp_last_error.
// The parts form one translation unit, as libtorch's headers are slow to compile.

#include <ATen/ATen.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <caffe2/serialize/read_adapter_interface.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/operator.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <map>
#include <set>
#include <ostream>

#ifdef __APPLE__
#define LIBRARY_SUFFIX ".dylib"
#else
#define LIBRARY_SUFFIX ".so"
#endif

namespace jit = torch::jit;
using c10::IValue;
using Items = std::vector<IValue>;

namespace {

thread_local std::string last_error;

template <typename Body>
IValue* guarded(Body body) {
  try {
    return new IValue(body());
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "libtorch failed without a message";
  }
  return nullptr;
}

IValue tuple(Items items) { return c10::ivalue::Tuple::create(std::move(items)); }

template <typename... Fields>
IValue record(Fields... fields) {
  return tuple(Items{IValue(fields)...});
}

c10::ArrayRef<IValue> fields(const IValue& value) {
  return value.toTupleRef().elements().asArrayRef();
}

}  // namespace

extern "C" const char* tp_version() { return TORCH_VERSION; }
extern "C" const char* tp_last_error() { return last_error.c_str(); }

#include "types.inc"

#include "values.inc"

#include "operators.inc"

#include "cuda.inc"
#include "files.inc"
#include "linear.inc"
#include "modules.inc"

#include "facts.inc"
#include "objects.inc"
#include "read.inc"

#include "write.inc"
