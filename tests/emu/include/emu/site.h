// Where a kernel called an instruction, for error messages.
#pragma once

namespace jaxgemm::emu {

// As a default argument, `Site()` is the place of the call.
struct Site {
  const char* file;
  int line;

  explicit Site(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
};

}  // namespace jaxgemm::emu

namespace jaxgemm::ptx {
using emu::Site;
}
