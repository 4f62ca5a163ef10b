import { defineConfig } from "eslint/config";
import tseslint from "typescript-eslint";

// package.json holds TypeScript at 6.0, because typescript-eslint requires typescript<6.1.
export default defineConfig(
  { ignores: ["dist", "eslint.config.mjs"] },
  tseslint.configs.strictTypeChecked,
  { languageOptions: { parserOptions: { projectService: true } } },
);
