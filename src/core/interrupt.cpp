#include "core/interrupt.h"

#include <chrono>

namespace rabbet::detail {
namespace {

// The check runs only ten times a second, because Python's has to wait for the GIL, which a busy
// thread gives up only every 5 ms.
constexpr int64_t kCheckPeriodNs = 100'000'000;

std::atomic<void (*)()> host_check{nullptr};

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void set_interrupt_check(void (*check)()) { host_check = check; }

Interruption::Interruption()
    : caller_(std::this_thread::get_id()), next_check_ns_(now_ns() + kCheckPeriodNs) {}

Interruption::~Interruption() = default;

bool Interruption::requested() noexcept {
  if (requested_) return true;
  void (*const check)() = host_check;
  if (check == nullptr || std::this_thread::get_id() != caller_) return false;
  if (now_ns() < next_check_ns_) return false;
  try {
    check();
  } catch (...) {
    cause_ = std::current_exception();
    requested_ = true;
  }
  next_check_ns_ = now_ns() + kCheckPeriodNs;
  return requested_;
}

void Interruption::throw_if_requested() {
  if (requested()) std::rethrow_exception(cause_);
}

}  // namespace rabbet::detail
