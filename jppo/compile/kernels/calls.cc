// XLA's side of the kernel: from a custom call to `execute`.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jppo {
namespace {

// `numbers` are those of a `Plan`, and then the operation's settings.
ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
               std::string_view instruction_set, ffi::Span<const Size> numbers) {
  const Kernel* kernel = find_kernel(instruction_set.data(), instruction_set.size());
  if (!kernel) return ffi::Error::InvalidArgument("This CPU lacks the kernel's instruction set.");
  Array arrays[kMostArrays];
  const size_t given = args.size(), count = given + rets.size();
  for (size_t i = 0; i < count; i++) {
    const auto x = i < given ? *args.get<ffi::AnyBuffer>(i) : **rets.get<ffi::AnyBuffer>(i - given);
    arrays[i] = {static_cast<float*>(x.untyped_data()), Size(x.element_count())};
  }
  Plan plan;
  std::memcpy(&plan, numbers.begin(), sizeof plan);
  // Whoever has limited XLA's threads has limited these.
  if (plan.threads > 1) plan.threads = std::min<Size>(plan.threads, pool.num_threads());
  execute(*kernel, plan, numbers.begin() + sizeof plan / sizeof(Size), arrays, count);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jppo

#pragma GCC visibility push(default)

extern "C" bool jppo_can_run(const char* name) {
  return jppo::find_kernel(name, std::strlen(name));
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jppo_kernel, jppo::run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("instruction_set")
                                  .Attr<ffi::Span<const jppo::Size>>("numbers"));

#pragma GCC visibility pop
