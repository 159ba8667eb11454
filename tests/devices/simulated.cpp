// A PrivateUse1 backend that runs the CPU's kernels in place. simulated.py builds and describes it.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>
#include <unistd.h>
using namespace c10;
using at::Tensor;
constexpr auto SIM = DeviceType::PrivateUse1;
static thread_local DeviceIndex current = 0;
static std::atomic<int64_t> live{0}, peak{0};
static pid_t user = 0;
extern "C" {
int no_float64 = 0;
void (*on_sync)() = nullptr;
int64_t take_peak() { return peak.exchange(live); }
}
static at::Generator& rng() { static auto g = at::detail::createCPUGenerator(0); return g; }
static Device indexed(Device d) { return d.has_index() ? d : Device(SIM, current); }

struct Held { Storage host; int64_t bytes; };
static DataPtr hold(Storage host, Device device) {
  TORCH_CHECK(!user || user == getpid(), "Cannot re-initialize the device in a forked subprocess");
  user = getpid();
  auto* held = new Held{host, (int64_t)host.nbytes()};
  peak = std::max<int64_t>(peak, live += held->bytes);
  return {host.mutable_data(), held, [](void* p) { live -= ((Held*)p)->bytes; delete (Held*)p; }, device};
}
struct Memory final : Allocator {
  DataPtr allocate(size_t n) override {
    return hold(Storage(Storage::use_byte_size_t(), n, GetCPUAllocator(), true), Device(SIM, current));
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
};
static Memory memory;
REGISTER_ALLOCATOR(SIM, &memory);

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return SIM; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return Device(SIM, current); }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { current = indexed(d).index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, indexed(d)); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(0); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return rng(); }
};
static bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);
extern "C" void random_state(uint8_t* bytes, int64_t n, int set) {
  auto state = rng().get_state();
  if (set) { memcpy(state.data_ptr(), bytes, n); rng().set_state(state); } else memcpy(bytes, state.data_ptr(), n);
}

static Tensor like(const Tensor& t, Storage storage, DispatchKey key) {
  auto made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), t.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return made;
}

// Shows the operator CPU tensors on the same memory, and turns what it returns or resizes back.
static void run(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const bool copy = name == "aten::copy_", indexes = name.find("index") != std::string::npos;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;
  std::vector<std::pair<Storage, Storage>> storages;
  bool waits = name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero" ||
               name == "aten::masked_select" || name.find("unique") != std::string::npos;
  auto meet = [&](Device d) {
    TORCH_CHECK(copy || !device || *device == d, "Expected all tensors to be on the same device, but ", name,
                " found ", *device, " and ", d);
    device = d;
  };
  auto host_storage = [&](const Storage& s) {
    for (auto& [own, host] : storages) if (own.is_alias_of(s)) return host;
    Storage host(Storage::use_byte_size_t(), s.nbytes(), DataPtr(const_cast<void*>(s.data()), kCPU), GetCPUAllocator(), true);
    return storages.emplace_back(s, host).second;
  };
  auto host = [&](const Tensor& t, bool written, bool index) -> Tensor {
    if (!t.defined()) return t;
    if (t.device().type() != SIM) {
      waits |= copy && written;
      if (!copy && !index && (written || t.dim())) meet(t.device());
      return t;
    }
    meet(t.device());
    waits |= index && t.scalar_type() == kBool;
    for (auto& [own, alias] : pairs) if (own.is_same(t)) return alias;
    return pairs.emplace_back(t, like(t, host_storage(t.storage()), DispatchKey::CPU)).second;
  };
  for (size_t i = 0; i < count; i++) {
    auto& value = (*stack)[first + i];
    const auto* alias = schema.arguments()[i].alias_info();
    const bool written = alias && alias->isWrite();
    if (value.isTensor()) value = host(value.toTensor(), written, false);
    else if (value.isTensorList()) {
      List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) list.push_back(host(t, written, false));
      value = list;
    } else if (value.isOptionalTensorList()) {
      List<std::optional<Tensor>> list;
      for (auto& t : value.toOptionalTensorVector()) list.push_back(t ? std::optional(host(*t, false, indexes)) : t);
      value = list;
    } else if (value.isDevice()) { meet(indexed(value.toDevice())); value = Device(kCPU); }
    else if (value.isStorage()) value = host_storage(value.toStorage());
    else TORCH_CHECK(!value.isGenerator(), "Expected a 'sim' device type for generator but found 'cpu'");
  }
  if (waits && on_sync) on_sync();
  auto cpu_rng = at::detail::getDefaultCPUGenerator();
  const bool random = op.hasTag(at::Tag::nondeterministic_seeded);
  auto swap = [&] { auto state = cpu_rng.get_state(); cpu_rng.set_state(rng().get_state()); rng().set_state(state); };
  if (random) swap();
  { at::AutoDispatchBelowADInplaceOrView below; op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack); }
  if (random) swap();
  for (auto& [own, alias] : storages)
    if (own.data() != alias.data()) { own.set_data_ptr_noswap(hold(alias, own.device())); own.set_nbytes(alias.nbytes()); }
  auto own_storage = [&](const Storage& s) {
    for (auto& [own, alias] : storages) if (alias.is_alias_of(s)) return own;
    return storages.emplace_back(Storage(Storage::use_byte_size_t(), s.nbytes(), hold(s, *device), &memory, true), s).first;
  };
  for (auto& [own, alias] : pairs) {
    auto* impl = own.unsafeGetTensorImpl();
    if (auto s = own_storage(alias.storage()); !s.is_alias_of(own.storage())) impl->set_storage_keep_dtype(s);
    if (own.sizes() != alias.sizes() || own.strides() != alias.strides() || own.storage_offset() != alias.storage_offset())
      impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
  auto back = [&](const Tensor& t) -> Tensor {
    for (auto& [own, alias] : pairs) if (alias.is_same(t)) return own;
    if (!t.defined() || copy) return t;
    TORCH_CHECK_TYPE(!no_float64 || t.scalar_type() != kDouble, "Cannot convert a MPS Tensor to float64 dtype as the "
                     "MPS framework doesn't support float64. Please use float32 instead.");
    auto storage = own_storage(t.storage());
    for (auto& [own, alias] : pairs)
      if (own.storage().is_alias_of(storage)) {  // a view is an inference tensor only if its base is
        auto view = at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, std::move(storage), own.key_set(), t.dtype());
        view.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
        return view;
      }
    return like(t, storage, DispatchKey::PrivateUse1);
  };
  for (size_t i = first; i < stack->size(); i++) {
    auto& value = (*stack)[i];
    if (value.isTensor()) value = back(value.toTensor());
    else if (value.isTensorList()) {
      List<Tensor> list;
      for (const Tensor& t : value.toTensorVector()) list.push_back(back(t));
      value = list;
    }
  }
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (auto* name : {"copy_", "convolution", "convolution_backward", "index.Tensor", "native_layer_norm", "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run>());
}
