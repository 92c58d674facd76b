// The stand-in for libcuda.so.1, and the standin_* functions with which tests steer it.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>

#include "machine.h"

// Present under ThreadSanitizer only.
extern "C" {
[[gnu::weak]] void AnnotateIgnoreSyncBegin(const char*, int);
[[gnu::weak]] void AnnotateIgnoreSyncEnd(const char*, int);
[[gnu::weak]] void AnnotateIgnoreWritesBegin(const char*, int);
[[gnu::weak]] void AnnotateIgnoreWritesEnd(const char*, int);
}

namespace {

struct Access {
  std::uint64_t stream;
  std::uint64_t tick;
  CUdeviceptr start;
  CUdeviceptr end;
  bool writes;
};

enum class Source { user, pool };

struct Allocation {
  std::size_t bytes;
  int device;
  Source source;
  std::vector<Access> in_flight{};
};

struct Event {
  int device;
  Clock clock{};
  std::shared_ptr<Graph> capture{};
};

struct Replay {
  std::uint64_t stream;
  std::uint64_t tick;
  std::shared_ptr<Graph> graph;
};

struct Injection {
  std::string function;  // empty for any
  long skip;
  int driver_status;
  int cublas_status;
};

struct Machine {
  std::mutex mutex;
  Clock done;
  std::uint64_t next_stream_id = device_count + 1;
  std::uint64_t next_capture_id = 1;
  std::array<Stream, device_count> legacy{Stream{1, 0}, Stream{2, 1}};
  std::map<CUdeviceptr, Allocation> allocations;
  std::vector<Replay> launched;  // a graph lasts until they are done
  std::size_t capacity = std::size_t{80} << 30U;
  std::array<std::size_t, device_count> pool_reserved{};
  std::map<std::string, long> counts;
  std::string violations;
  std::optional<Injection> injection;
  std::string injected_into;
  std::string hooked_function;
  void (*hook)() = nullptr;
  unsigned delay_microseconds = 0;
};

Machine& machine = *new Machine();
auto& streams = new_table<CUstream, Stream>("streams");
auto& per_thread_streams = *new std::vector<Stream*>();
auto& events = new_table<CUevent, Event>("events");
auto& pools = new_table<CUmemoryPool, int>("pools");
auto& graphs = new_table<CUgraph, std::shared_ptr<Graph>>("graphs");
auto& executables = new_table<CUgraphExec, std::shared_ptr<Graph>>("executables");
auto& user_objects = new_table<CUuserObject, std::shared_ptr<void>>("user objects");
auto& modules = new_table<CUmodule, int>("modules");

thread_local int thread_device = -1;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local std::array<Stream*, device_count> thread_streams{};

// Hidden from ThreadSanitizer, to which this lock would order all threads and so excuse any race.
class Locked {
 public:
  Locked() {
    annotate(AnnotateIgnoreSyncBegin);
    annotate(AnnotateIgnoreWritesBegin);
    machine.mutex.lock();
  }
  ~Locked() {
    machine.mutex.unlock();
    annotate(AnnotateIgnoreWritesEnd);
    annotate(AnnotateIgnoreSyncEnd);
  }

 private:
  static void annotate(void (*annotation)(const char*, int)) {
    if (annotation != nullptr) annotation(__FILE__, __LINE__);
  }
};

void require(bool condition, CUresult otherwise) {
  if (!condition) throw Status{otherwise};
}

int checked(int device) {
  require(device >= 0 && device < device_count, CUDA_ERROR_INVALID_DEVICE);
  return device;
}

// A context's handle is its device's ordinal plus one.
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(std::intptr_t{device} + 1); }
void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

bool covers(const Clock& clock, std::uint64_t stream, std::uint64_t tick) {
  const auto found = clock.find(stream);
  return found != clock.end() && found->second >= tick;
}

void forget_finished_replays() {
  auto& all = machine.launched;
  const auto is_done = [](const Replay& x) { return covers(machine.done, x.stream, x.tick); };
  all.erase(std::remove_if(all.begin(), all.end(), is_done), all.end());
}

std::vector<Stream*> all_streams() {
  std::vector<Stream*> all = per_thread_streams;
  for (Stream& stream : machine.legacy) all.push_back(&stream);
  for (auto& [handle, stream] : streams.objects) all.push_back(&stream);
  return all;
}

// The last tick of each stream there has ever been.
Clock& issued = *new Clock();

std::size_t bytes_in_use(int device, Source source) {
  std::size_t total = 0;
  for (const auto& [address, allocation] : machine.allocations) {
    if (allocation.device == device && allocation.source == source) total += allocation.bytes;
  }
  return total;
}

CUdeviceptr allocate(const Allocation& allocation) {
  require(allocation.bytes > 0, CUDA_ERROR_INVALID_VALUE);
  std::size_t total = allocation.bytes;
  for (const Source source : {Source::user, Source::pool}) {
    total += bytes_in_use(allocation.device, source);
  }
  require(total <= machine.capacity, CUDA_ERROR_OUT_OF_MEMORY);
  void* memory = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  machine.allocations.emplace(address, allocation);
  count_live("allocations", 1);
  return address;
}

Allocation& allocation_at(CUdeviceptr address) {
  if (machine.allocations.count(address) == 0) violation("a free of memory that is not allocated");
  require(machine.allocations.count(address) != 0, CUDA_ERROR_INVALID_VALUE);
  return machine.allocations.at(address);
}

void deallocate(CUdeviceptr address) {
  munmap(host(address), allocation_at(address).bytes);
  machine.allocations.erase(address);
  count_live("allocations", -1);
}

// Allocating and freeing count as writes, so that any use outside the two is a race.
void touch_whole(Stream& stream, CUdeviceptr address) {
  const std::size_t bytes = allocation_at(address).bytes;
  stream.enqueue([=](Stream& on) { on.touch(host(address), bytes, true); });
}

void synchronize(Stream& stream, const char* function) {
  unsafe_in_capture(function);
  if (stream.capture) stream.capture->broken = true;
  require(!stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  merge(machine.done, stream.clock);
}

void copy(CUstream handle, void* to, const void* from, std::size_t bytes, bool to_device) {
  stream_of(handle).enqueue([=](Stream& on) {
    if (on.touch(to_device ? to : from, bytes, to_device)) std::memcpy(to, from, bytes);
  });
}

bool finished(CUevent handle) {
  const Event& event = events[handle];
  require(!event.capture, CUDA_ERROR_CAPTURED_EVENT);
  return std::all_of(event.clock.begin(), event.clock.end(), [](const auto& point) {
    return covers(machine.done, point.first, point.second);
  });
}

const char* name_of(CUresult status) {
  switch (status) {
    NAME(CUDA_ERROR_INVALID_VALUE)
    NAME(CUDA_ERROR_OUT_OF_MEMORY)
    NAME(CUDA_ERROR_NOT_INITIALIZED)
    NAME(CUDA_ERROR_INVALID_DEVICE)
    NAME(CUDA_ERROR_INVALID_CONTEXT)
    NAME(CUDA_ERROR_INVALID_HANDLE)
    NAME(CUDA_ERROR_CAPTURED_EVENT)
    NAME(CUDA_ERROR_NOT_SUPPORTED)
    NAME(CUDA_ERROR_UNKNOWN)
    default:
      return nullptr;
  }
}

}  // namespace

void violation(const std::string& what) {
  if (machine.violations.find(what) == std::string::npos) machine.violations += what + "\n";
}

void count_live(const char* kind, int change) { machine.counts[kind] += change; }

int current_device() {
  require(thread_device >= 0, CUDA_ERROR_INVALID_CONTEXT);
  return thread_device;
}

Stream& stream_of(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return machine.legacy[current_device()];
  if (handle != CU_STREAM_PER_THREAD) return streams[handle];
  Stream*& own = thread_streams[current_device()];
  if (own == nullptr) {
    own = per_thread_streams.emplace_back(new Stream{machine.next_stream_id++, thread_device});
  }
  return *own;
}

void unsafe_in_capture(const char* function) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (Stream* stream : all_streams()) {
    if (!stream->capture || stream->capture->mode != CU_STREAM_CAPTURE_MODE_GLOBAL) continue;
    stream->capture->broken = true;
    violation(std::string(function) + " ruined a capture");
  }
}

void Stream::enqueue(const Work& work) {
  if (capture) return capture->nodes.push_back(work);
  issued[id] = ++clock[id];
  work(*this);
}

bool Stream::touch(const void* pointer, std::size_t bytes, bool writes) {
  const auto start = reinterpret_cast<CUdeviceptr>(pointer);
  auto found = machine.allocations.upper_bound(start);
  if (found == machine.allocations.begin() ||
      start + bytes > (--found)->first + found->second.bytes || found->second.device != device) {
    violation("work on memory that is freed, too short or another device's");
    return false;
  }
  const Access now{id, clock[id], start, start + bytes, writes};
  std::vector<Access> kept{now};
  for (const Access& old : found->second.in_flight) {
    if (covers(machine.done, old.stream, old.tick)) continue;
    const bool ordered = covers(clock, old.stream, old.tick);
    if (!ordered && (writes || old.writes) && old.start < now.end && now.start < old.end) {
      violation("a race: work that can overlap shares memory");
    }
    const bool superseded =
        ordered && now.start <= old.start && old.end <= now.end && (writes || !old.writes);
    if (!superseded) kept.push_back(old);
  }
  found->second.in_flight = std::move(kept);
  return true;
}

int perform(const char* function, Role role, const std::function<void()>& body) {
  void (*hook)() = nullptr;
  unsigned delay = 0;
  {
    const Locked locked;
    delay = machine.delay_microseconds;
    if (machine.hooked_function == function) hook = std::exchange(machine.hook, nullptr);
  }
  if (hook != nullptr) hook();
  if (delay > 0) usleep(delay);

  const Locked locked;
  ++machine.counts[function];
  int status = 0;
  auto& injection = machine.injection;
  if (injection && (injection->function.empty() || injection->function == function) &&
      injection->skip-- == 0) {
    const bool in_cublas = std::strncmp(function, "cublas", 6) == 0;
    status = in_cublas ? injection->cublas_status : injection->driver_status;
    machine.injected_into = function;
    injection.reset();
  }
  try {
    forget_finished_replays();
    if (status == 0 || role == Role::cleanup) body();
  } catch (const Status& thrown) {
    return thrown.code;
  }
  return status;
}

using Result = CUresult;

extern "C" {

CUresult cuGetProcAddress(const char* symbol, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, (std::string(symbol) + "_v2").c_str());
  if (*function == nullptr) *function = dlsym(self, symbol);
  return CUDA_SUCCESS;
}

// The real NVRTC asks for this once a driver is loaded, and does without it.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = name_of(status);
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
  return cuGetErrorName(status, text);
}

// Devices and contexts

API(cuInit, (unsigned), {})
API(cuDriverGetVersion, (int* version), { *version = CUDA_VERSION; })
API(cuDeviceGetCount, (int* count), { *count = device_count; })
API(cuDeviceGet, (CUdevice * device, int ordinal), { *device = checked(ordinal); })
API(cuDeviceTotalMem, (size_t* bytes, CUdevice), { *bytes = machine.capacity; })
API(cuDeviceGetName, (char* name, int size, CUdevice), { std::snprintf(name, size, "Stand-in"); })
API(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice device), {
  checked(device);
  std::map<CUdevice_attribute, int> hopper{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                                           {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
                                           {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 64 << 10},
                                           {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1}};
  *value = hopper[attribute];
})
API(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device),
    { *context = context_of(checked(device)); })
API(cuCtxGetCurrent, (CUcontext * context), { *context = context_of(thread_device); })
API(cuCtxSetCurrent, (CUcontext context),
    { thread_device = static_cast<int>(reinterpret_cast<std::intptr_t>(context)) - 1; })
API(cuCtxGetDevice, (CUdevice * device), { *device = current_device(); })

// Streams and events

API(cuStreamCreate, (CUstream * stream, unsigned),
    { *stream = streams.add({machine.next_stream_id++, current_device()}); })
CLEANUP(cuStreamDestroy, (CUstream stream), { streams.remove(stream); })
API(cuStreamGetId, (CUstream stream, unsigned long long* id), {
  require(!stream_of(stream).capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  *id = stream_of(stream).id;
})
API(cuStreamSynchronize, (CUstream stream),
    { synchronize(stream_of(stream), "cuStreamSynchronize"); })
API(cuEventCreate, (CUevent * event, unsigned), { *event = events.add({current_device()}); })
CLEANUP(cuEventDestroy, (CUevent event), { events.remove(event); })
API(cuEventRecord, (CUevent event, CUstream handle), {
  const Stream& stream = stream_of(handle);
  require(events[event].device == stream.device, CUDA_ERROR_INVALID_HANDLE);
  events[event] = {stream.device, stream.clock, stream.capture};
})
API(cuEventQuery, (CUevent event), {
  unsafe_in_capture("cuEventQuery");
  require(finished(event), CUDA_ERROR_NOT_READY);
})
API(cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent end), {
  require(finished(start) && finished(end), CUDA_ERROR_NOT_READY);
  *milliseconds = 0.1F;
})
API(cuStreamWaitEvent, (CUstream handle, CUevent event, unsigned), {
  Stream& stream = stream_of(handle);
  const Event& point = events[event];
  require(!stream.capture || stream.capture == point.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  stream.capture = point.capture;
  if (!stream.capture) merge(stream.clock, point.clock);
})

// Memory

API(cuMemAlloc, (CUdeviceptr * address, size_t bytes),
    { *address = allocate({bytes, current_device(), Source::user}); })
// Like a framework's allocator, this hands the memory on in the order of the legacy stream.
CUresult standin_free(CUdeviceptr address) {
  const Locked locked;
  touch_whole(machine.legacy[allocation_at(address).device], address);
  deallocate(address);
  return CUDA_SUCCESS;
}
API(cuMemPoolCreate, (CUmemoryPool * pool, const CUmemPoolProps* properties), {
  unsafe_in_capture("cuMemPoolCreate");
  *pool = pools.add(checked(properties->location.id));
})
CLEANUP(cuMemPoolDestroy, (CUmemoryPool pool), { pools.remove(pool); })
API(cuMemPoolSetAttribute, (CUmemoryPool pool, CUmemPool_attribute, void*), { pools[pool]; })
API(cuMemPoolGetAttribute, (CUmemoryPool pool, CUmemPool_attribute, void* value),
    { *static_cast<cuuint64_t*>(value) = machine.pool_reserved[pools[pool]]; })
API(cuMemPoolTrimTo, (CUmemoryPool pool, size_t), {
  unsafe_in_capture("cuMemPoolTrimTo");
  machine.pool_reserved[pools[pool]] = bytes_in_use(pools[pool], Source::pool);
})
API(cuMemAllocFromPoolAsync,
    (CUdeviceptr * address, size_t bytes, CUmemoryPool pool, CUstream handle), {
      Stream& stream = stream_of(handle);
      const int device = pools[pool];
      unsafe_in_capture("cuMemAllocFromPoolAsync");
      if (stream.capture) violation("an allocation node, which a full card would fail to replay");
      *address = allocate({bytes, device, Source::pool});
      std::size_t& reserved = machine.pool_reserved[device];
      reserved = std::max(reserved, bytes_in_use(device, Source::pool));
      touch_whole(stream, *address);
    })
CLEANUP(cuMemFreeAsync, (CUdeviceptr address, CUstream handle), {
  Stream& stream = stream_of(handle);
  unsafe_in_capture("cuMemFreeAsync");
  touch_whole(stream, address);
  deallocate(address);
})
API(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream), {
  stream_of(stream).enqueue([=](Stream& on) {
    if (on.touch(host(to), bytes, true)) std::memset(host(to), value, bytes);
  });
})
API(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream), {
  stream_of(stream).enqueue([=](Stream& on) {
    if (on.touch(host(from), bytes, false) && on.touch(host(to), bytes, true)) {
      std::memcpy(host(to), host(from), bytes);
    }
  });
})
API(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t bytes, CUstream stream),
    { copy(stream, host(to), from, bytes, true); })
API(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t bytes, CUstream stream),
    { copy(stream, to, host(from), bytes, false); })

// Kernels are loaded and launched, but compute nothing.

API(cuModuleLoadData, (CUmodule * module, const void*), {
  unsafe_in_capture("cuModuleLoadData");
  *module = modules.add(current_device());
})
API(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char*),
    { *function = reinterpret_cast<CUfunction>(module); })
API(cuFuncSetAttribute, (CUfunction, CUfunction_attribute, int), {})
API(cuTensorMapEncodeIm2col,
    (CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*,
     const int*, const int*, cuuint32_t, cuuint32_t, const cuuint32_t*, CUtensorMapInterleave,
     CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill),
    {})
API(cuTensorMapEncodeTiled,
    (CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*,
     const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
     CUtensorMapL2promotion, CUtensorMapFloatOOBfill),
    {})
API(cuLaunchKernelEx, (const CUlaunchConfig* config, CUfunction function, void**, void**), {
  Stream& stream = stream_of(config->hStream);
  require(modules[reinterpret_cast<CUmodule>(function)] == stream.device,
          CUDA_ERROR_INVALID_HANDLE);
  const unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  require(threads > 0 && threads <= 1024, CUDA_ERROR_INVALID_VALUE);
  require(config->gridDimX > 0 && config->gridDimY - 1 < 65535 && config->gridDimZ - 1 < 65535,
          CUDA_ERROR_INVALID_VALUE);
  stream.enqueue([](Stream&) {});
})

// Graphs

API(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * mode),
    { std::swap(*mode, thread_mode); })
API(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode), {
  stream_of(stream).capture = std::make_shared<Graph>(Graph{mode, machine.next_capture_id++});
})
API(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status), {
  *status =
      stream_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
})
API(cuStreamEndCapture, (CUstream handle, CUgraph* graph), {
  const std::shared_ptr<Graph> captured = stream_of(handle).capture;
  for (Stream* stream : all_streams()) {
    if (stream->capture == captured) stream->capture.reset();
  }
  require(captured && !captured->broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  *graph = graphs.add(captured);
})
CLEANUP(cuGraphDestroy, (CUgraph graph), { graphs.remove(graph); })
API(cuGraphInstantiateWithFlags, (CUgraphExec * executable, CUgraph graph, unsigned long long),
    { *executable = executables.add(graphs[graph]); })
CLEANUP(cuGraphExecDestroy, (CUgraphExec executable), { executables.remove(executable); })
API(cuGraphLaunch, (CUgraphExec executable, CUstream stream), {
  Stream& on = stream_of(stream);
  for (const Work& node : executables[executable]->nodes) on.enqueue(node);
  machine.launched.push_back({on.id, on.clock[on.id], executables[executable]});
})
API(cuStreamGetCaptureInfo,
    (CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
     const CUgraphNode**, size_t*),
    {
      Graph* captured = stream_of(stream).capture.get();
      *status = captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
      *id = captured ? captured->id : 0;
      *graph = reinterpret_cast<CUgraph>(captured);  // good only for the next function but one
    })
API(cuUserObjectCreate,
    (CUuserObject * object, void* argument, CUhostFn destroy, unsigned, unsigned),
    { *object = user_objects.add(std::shared_ptr<void>(argument, destroy)); })
API(cuGraphRetainUserObject, (CUgraph graph, CUuserObject object, unsigned, unsigned), {
  reinterpret_cast<Graph*>(graph)->retained.push_back(user_objects[object]);
  user_objects.remove(object);
})
CLEANUP(cuUserObjectRelease, (CUuserObject object, unsigned), { user_objects.remove(object); })

// For the tests

void standin_finish() {
  const Locked locked;
  machine.done = issued;
  forget_finished_replays();
}

// Live objects of a kind, or calls of a function.
long standin_count(const char* name) {
  const Locked locked;
  return machine.counts[name];
}

void standin_set_capacity(std::size_t bytes) {
  const Locked locked;
  machine.capacity = bytes;
}

void standin_set_delay(unsigned microseconds) {
  const Locked locked;
  machine.delay_microseconds = microseconds;
}

// After `skip` more calls of `function` (of any function, if it is empty), one call fails.
void standin_inject(const char* function, long skip, int driver_status, int cublas_status) {
  const Locked locked;
  machine.injection = {function, skip, driver_status, cublas_status};
  machine.injected_into.clear();
}

// Withdraws the injection, and names the function that it struck, if any.
const char* standin_injected_into() {
  const Locked locked;
  machine.injection.reset();
  return machine.injected_into.c_str();
}

// `hook` runs once, at the start of the next call of `function`.
void standin_before(const char* function, void (*hook)()) {
  const Locked locked;
  machine.hooked_function = function;
  machine.hook = hook;
}

const char* standin_violations() {
  const Locked locked;
  return machine.violations.c_str();
}

}  // extern "C"
