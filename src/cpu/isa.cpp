#include "cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace rabbet::detail::cpu {
namespace {

#define RABBET_ISA_NAME(isa, ...) #isa,
constexpr const char* kNames[] = {RABBET_INSTRUCTION_SETS(RABBET_ISA_NAME, )};

#define RABBET_ISA_OWNER(isa, owner, ...) Isa::owner,
constexpr Isa kPopcountOwners[] = {RABBET_OWNERS_OF_POPCOUNT(RABBET_ISA_OWNER, )};

/// Linux lets a process use AMX's registers only once it has asked for permission, as this does.
bool system_allows([[maybe_unused]] Isa isa) {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  if (isa == Isa::amx) return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return true;
}

bool is_supported(Isa isa) {
#ifdef __x86_64__
  __builtin_cpu_init();
#endif
#define RABBET_ISA_SUPPORTED(isa, supported, ...) supported,
  const bool has_features[] = {RABBET_INSTRUCTION_SETS(RABBET_ISA_SUPPORTED, )};
  return has_features[static_cast<int>(isa)] && system_allows(isa);
}

}  // namespace

std::span<const char* const> isa_names() { return kNames; }

std::vector<const char*> main_isa_names() {
  std::vector<const char*> names;
  for (size_t index = 0; index < std::size(kNames); ++index) {
    if (kPopcountOwners[index] == static_cast<Isa>(index)) names.push_back(kNames[index]);
  }
  return names;
}

Isa best_isa() { return best_isa(static_cast<Isa>(std::size(kNames) - 1)); }

Isa best_isa(Isa cap) {
  while (!is_supported(cap)) cap = static_cast<Isa>(static_cast<int>(cap) - 1);
  return cap;
}

#ifdef __x86_64__
std::string processor_name() {
  constexpr unsigned kFirstNameLeaf = 0x80000002;
  unsigned words[13] = {};
  for (size_t leaf = 0; leaf < 3; ++leaf) {
    unsigned* part = words + 4 * leaf;
    __get_cpuid(kFirstNameLeaf + leaf, part, part + 1, part + 2, part + 3);
  }
  const std::string name(reinterpret_cast<const char*>(words));
  return name.substr(0, name.find_last_not_of(' ') + 1);
}
#else
std::string processor_name() { return "CPU"; }
#endif

}  // namespace rabbet::detail::cpu
