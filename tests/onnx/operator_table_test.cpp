// The manual's table of operators is made from the importer's own. UPDATE_DOCS=1 writes it.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

#include "onnx/operators.h"

namespace tempra::onnx {
namespace {

constexpr std::string_view kHead = "| Family | Domain | Operators |\n|---|---|---|\n";

std::string make_table() {
  std::map<std::pair<std::string_view, std::string_view>, std::set<std::string_view>> rows;
  for (const Family& family : families()) {
    for (const Lowering& lowering : family.operators()) {
      size_t start = lowering.name.rfind('.') + 1;
      std::string_view domain = lowering.name.substr(0, std::max<size_t>(start, 1) - 1);
      rows[{domain, family.title}].insert(lowering.name.substr(start));
    }
  }
  std::string table(kHead);
  for (const auto& [key, names] : rows) {
    table +=
        fmt::format("| {} | {} | {} |\n", key.second, key.first.empty() ? "ONNX" : key.first,
                    join(names, ", ", [](std::string_view name) { return std::string(name); }));
  }
  return table;
}

TEST(Operators, NoneIsListedTwice) {
  std::set<std::string_view> names;
  for (const Family& family : families()) {
    for (const Lowering& lowering : family.operators()) {
      EXPECT_TRUE(names.insert(lowering.name).second) << lowering.name;
    }
  }
}

TEST(Operators, TheManualListsThemAll) {
  std::string page(MappedFile::open(OPERATORS_PAGE)->bytes());
  size_t start = page.find(kHead);
  ASSERT_NE(start, std::string::npos);
  size_t length = page.find("\n\n", start) + 1 - start;
  if (std::getenv("UPDATE_DOCS") != nullptr) {
    std::ofstream(OPERATORS_PAGE) << page.replace(start, length, make_table());
    GTEST_SKIP() << "the table was written";
  }
  EXPECT_EQ(page.substr(start, length), make_table()) << "run test_onnx with UPDATE_DOCS=1";
}

}  // namespace
}  // namespace tempra::onnx
