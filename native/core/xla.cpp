#include "core/xla.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>

#ifdef LT_HAS_XLA
#include <xla/ffi/api/c_api.h>
#endif

namespace lt {
namespace {

struct XlaCalls {
  std::mutex mutex;
  std::unordered_map<std::int64_t, XlaCall> by_key;  // never changed once they are in
};

#ifdef LT_HAS_XLA

const XlaCall& call_of(const XLA_FFI_Attrs& attributes) {
  auto& calls = immortal<XlaCalls>();
  if (attributes.size == 1 && attributes.types[0] == XLA_FFI_AttrType_SCALAR) {
    const void* key = static_cast<const XLA_FFI_Scalar*>(attributes.attrs[0])->value;
    const std::scoped_lock lock(calls.mutex);
    const auto found = calls.by_key.find(*static_cast<const std::int64_t*>(key));
    if (found != calls.by_key.end()) return found->second;
  }
  throw std::runtime_error(
      "this call was planned in another process. Call the jitted function itself, not an "
      "exported or serialized copy");
}

Addresses addresses_in(const XLA_FFI_CallFrame& frame, const XlaCall& call) {
  Addresses addresses{};
  for (std::int64_t i = 0; i < frame.args.size + frame.rets.size; ++i) {
    const void* buffer =
        i < frame.args.size ? frame.args.args[i] : frame.rets.rets[i - frame.args.size];
    const auto address =
        reinterpret_cast<CUdeviceptr>(static_cast<const XLA_FFI_Buffer*>(buffer)->data);
    if (address % xla_alignment != 0) {
      throw std::runtime_error("an array is not aligned to 16 bytes. Pass a copy of it");
    }
    addresses.at(call.slots.at(i)) = address;
  }
  addresses[scratch_slot] += -addresses[scratch_slot] % xla_scratch_slack;
  return addresses;
}

XLA_FFI_Error* run_for_xla(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_Stream_Get(&stream)) return error;
  XLA_FFI_DeviceOrdinal_Get_Args place{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                       frame.ctx, 0};
  if (XLA_FFI_Error* error = frame.api->XLA_FFI_DeviceOrdinal_Get(&place)) return error;

  const XlaCall& call = call_of(frame.attrs);
  const auto program = call.programs.find(place.device_ordinal);
  if (program == call.programs.end()) {
    throw std::runtime_error("this call has no plan for GPU " +
                             std::to_string(place.device_ordinal) +
                             ". lt.plan_for, with arrays on that GPU, says why");
  }
  const Device& device = Device::get(place.device_ordinal);
  const DeviceScope scope(device);
  program->second->run(device, addresses_in(frame, call), call.numbers,
                       static_cast<CUstream>(stream.stream));
  return nullptr;
}

void describe_handler(const XLA_FFI_Api* xla, XLA_FFI_Metadata& metadata) {
  // XLA refuses a handler newer than itself, but all that this one uses is as old as version 0.1.
  std::pair running(0, 1);  // an old XLA does not say
  if (xla != nullptr) running = {xla->api_version.major_version, xla->api_version.minor_version};
  std::tie(metadata.api_version.major_version, metadata.api_version.minor_version) =
      std::min(std::pair(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR), running);
  metadata.traits = XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

XLA_FFI_Error* xla_error(const XLA_FFI_Api& xla, const std::string& reason) {
  const std::string message = "cublaslt_py: " + reason + ".";
  XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                      message.c_str(), XLA_FFI_Error_Code_INTERNAL};
  return xla.XLA_FFI_Error_Create(&arguments);
}

XLA_FFI_Error* handle_for_xla(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    describe_handler(frame->api,
                     *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata);
    return nullptr;
  }
  try {
    return run_for_xla(*frame);
  } catch (const Failure& failure) {
    return xla_error(*frame->api, std::string(failure.what()) + " in " + failure.function);
  } catch (const std::exception& error) {
    return xla_error(*frame->api, error.what());
  }
}

#else

constexpr void (*handle_for_xla)() = nullptr;

#endif

}  // namespace

void add_xla_call(std::int64_t key, const XlaCall& call) {
  auto& calls = immortal<XlaCalls>();
  const std::scoped_lock lock(calls.mutex);
  calls.by_key.try_emplace(key, call);
}

void* xla_handler() { return reinterpret_cast<void*>(handle_for_xla); }

}  // namespace lt
