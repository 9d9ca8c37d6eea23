// The kernel as a program of its own, for an emulator. It answers each call on its input with all
// of that call's arrays. A call is lists of numbers, each after its length: those of `calls.cc`,
// the arrays' sizes, and then the floats of each.
#include <cstdio>
#include <cstring>
#include <vector>

#include "kernel.h"

using namespace jppo;

template <class T>
std::vector<T> read_list() {
  Size count = 0;
  std::fread(&count, sizeof count, 1, stdin);
  std::vector<T> list(count);
  std::fread(list.data(), sizeof(T), count, stdin);
  return list;
}

int main(int, char** words) {
  const Kernel* kernel = find_kernel(words[1], std::strlen(words[1]));
  for (std::vector<Size> numbers; kernel && !(numbers = read_list<Size>()).empty();) {
    std::vector<std::vector<float>> floats(read_list<Size>().size());
    std::vector<Array> arrays;
    for (auto& x : floats) x = read_list<float>(), arrays.push_back({x.data(), Size(x.size())});
    Plan plan;
    std::memcpy(&plan, numbers.data(), sizeof plan);
    execute(*kernel, plan, &numbers[sizeof plan / sizeof(Size)], arrays.data(), arrays.size());
    for (auto& x : floats) std::fwrite(x.data(), sizeof(float), x.size(), stdout);
    std::fflush(stdout);
  }
  return !kernel;
}
