// libdeformkit_trt_register.so: being loaded is enough for it to add libdeformkit_trt.so to TensorRT's registry.
//
// It is a library of its own because loadLibrary, and so an engine with embedded plugins, refuses a library whose
// plugins are already registered. It links to no TensorRT, and finds the one that the process uses.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>

#include "adapter.h"

namespace {

// IPluginRegistry's virtual functions moved between TensorRT 10 and 11, so only the headers' own major version will
// do. TensorRT-RTX has the layout of 11 from 1.7, its first release to take plugins.
#define DK_TEXT(x) #x
#define DK_SONAME(name, major) name ".so." DK_TEXT(major)
constexpr const char* kRtx = "libtensorrt_rtx.so.1";
constexpr int kRtxWithPlugins = 10700;
constexpr const char* kSonames[] = {
#if NV_TENSORRT_MAJOR >= 10
    DK_SONAME("libnvinfer", NV_TENSORRT_MAJOR), DK_SONAME("libnvinfer_lean", NV_TENSORRT_MAJOR),
#endif
#if NV_TENSORRT_MAJOR == 11 || NV_TENSORRT_MAJOR == 1
    kRtx
#endif
};

void register_with(void* tensorrt, const char* soname) {
  const auto version = reinterpret_cast<decltype(&getInferLibVersion)>(dlsym(tensorrt, "getInferLibVersion"));
  const auto get_registry = reinterpret_cast<decltype(&getPluginRegistry)>(dlsym(tensorrt, "getPluginRegistry"));
  dk::require(version && get_registry && (std::string_view(soname) != kRtx || version() >= kRtxWithPlugins), soname,
              " takes no plugins");
  nvinfer1::IPluginRegistry* registry = get_registry();
  int32_t count = 0;
  nvinfer1::IPluginCreatorInterface* const* creators = registry->getAllCreators(&count);
  for (nvinfer1::IPluginCreatorInterface* creator : std::span(creators, count))
    if (creator->getInterfaceInfo().kind == std::string_view("PLUGIN CREATOR_V3ONE") &&
        static_cast<nvinfer1::IPluginCreatorV3One*>(creator)->getPluginNamespace() == std::string_view(dk::kDomain))
      return;  // another copy came first
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&register_with), &self);
  const auto plugins = std::filesystem::canonical(self.dli_fname).replace_filename("libdeformkit_trt.so");
  dk::require(registry->loadLibrary(plugins.c_str()), soname, " could not load ", plugins);
}

[[gnu::constructor]] void register_plugins() noexcept {
  try {
    // Under LD_PRELOAD a server may load its TensorRT later, and then gets the copy that is loaded here.
    for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
      bool found = false;
      for (const char* soname : kSonames) {
        if (void* tensorrt = found && !only_if_loaded ? nullptr : dlopen(soname, RTLD_NOW | only_if_loaded)) {
          register_with(tensorrt, soname);
          found = true;
        }
      }
      if (found) return;
    }
    dk::refuse(kSonames[0], " was not found. Put its folder in LD_LIBRARY_PATH, or build deformkit with the headers ",
               "of the TensorRT in use");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "deformkit's plugins were not registered: %s\n", error.what());
  }
}

}  // namespace
