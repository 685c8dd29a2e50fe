#include "page.h"

#include "server/protocol.h"

namespace tempra::cli {
namespace {

constexpr const char* kPage =
#include "page.html.inc"
    ;
constexpr const char* kScript =
#include "page.js.inc"
    ;

}  // namespace

std::string make_page(const std::string& title, const std::string& inspection) {
  std::string page = kPage;
  std::string scripts = R"(<script type="application/json" id="data">)";
  // In JSON a < lies within a string, where its escape keeps a name from ending the element.
  for (char c : R"({"title":)" + server::quoted(title) + R"(,"engine":)" + inspection + "}") {
    scripts += c == '<' ? std::string("\\u003c") : std::string(1, c);
  }
  scripts += std::string("</script>\n<script>\n") + kScript + "</script>\n";
  return page.insert(page.rfind("</body>"), scripts);
}

}  // namespace tempra::cli
