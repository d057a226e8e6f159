// Lets the program that hosts rabbet stop a long CPU operator, as Python does on Ctrl-C.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>

namespace rabbet::detail {

/// Sets the function that long operators call from time to time, on the thread that called them.
/// It throws to stop the operator.
void set_interrupt_check(void (*check)());

/// Tells one call of an operator whether to stop. Make it on the caller's thread, and only in an
/// operator that does not change its inputs, since the work is left half done.
class Interruption {
 public:
  Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  /// Whether to give up. Any thread may ask, inside parallel_for too, and asking costs about as
  /// much as reading the clock.
  [[nodiscard]] bool requested() noexcept;

  /// Throws what the check threw, if it did. Call it on the caller's thread, outside parallel_for.
  void throw_if_requested();

 private:
  std::thread::id caller_;
  int64_t next_check_ns_;
  std::atomic<bool> requested_{false};
  std::exception_ptr cause_;
};

}  // namespace rabbet::detail
